# The wording of the generated chats. In a phrase, {} is a value, and (a/b/) is one of the choices.

words:
  common: >
    the of and to a in is it that for on with as was at by be this from or an are not but have had has they you we he
    she I my your our their his her its me us them there here when where which who why how what if then than so no all
    any each some more most other such only also very just about into over after before between under again will would
    can could should may must do does did been were one two three first last new old good long little great small big
  other: >
    time year people way day man woman child world life hand part place week company system program question work
    government number night point home water room mother father area money story fact month book eye job word business
    issue side kind head house service friend power hour game line end member law car city name team minute idea body
    information back parent face level office door health person art war history party result change morning reason
    research girl boy moment air teacher force education food music dog cat horse bird fish tree river mountain sea
    ocean sky sun moon star earth garden road bridge train ship window table chair paper letter school student doctor
    king queen country capital language science physics chemistry biology economy market price energy light sound colour
    color picture computer server network database function class method object string list array value error test
    memory model data code secret key python javascript rust linux html email website phone movie song poem essay joke
    recipe cake bread coffee tea pizza dinner breakfast apple banana orange lemon pineapple mango cherry tiger falcon
    dragon rabbit elephant penguin dolphin walrus otter rocket castle island forest desert winter summer spring autumn
    holiday trip meeting project report plan budget contract customer product design meaning love truth future president
    football chess quantum gravity theory say get make go know take see come think look want give use find tell ask seem
    feel try leave call keep let begin help talk turn start show hear play run move like live believe hold bring happen
    write provide sit stand lose pay meet include continue set learn lead understand watch follow stop create speak
    allow spend grow open walk win offer remember consider appear buy wait serve send expect build stay fall cut reach
    remain suggest raise pass sell require decide pull cook bake fix install sort compare explain said made went took
    came looked found told asked walked opened running working making using looking going high different large next
    early young important few public bad same able best better free true whole real full easy hard strong clear recent
    certain simple quick brown lazy happy quiet dark green blue red yellow purple golden silver cold warm hot slowly
    often never always sometimes today tomorrow yesterday now still already together however because while although
    through during without against around among user assistant instructions context response message request answer
    output input format text document section example version tool
  cities: >
    Paris London Tokyo Berlin Madrid Rome Oslo Lisbon Vienna Prague Dublin Cairo Lagos Nairobi Delhi Mumbai Beijing
    Shanghai Seoul Sydney Toronto Chicago Boston Seattle Austin Denver Miami Lima Amsterdam Stockholm Helsinki Warsaw
    Athens Istanbul Dubai Singapore Bangkok Moscow Zürich Montréal Bogotá München New_York San_Francisco Los_Angeles
    São_Paulo Hong_Kong Cape_Town Buenos_Aires Mexico_City Rio_de_Janeiro NYC France Japan China Germany Brazil Canada
    India Italy Spain
  extensions: >
    txt md py json csv cpp h js ts yaml toml log html rs go sh ini xml
  folders: >
    src docs tmp etc home data tests lib notes config README main index report todo app var usr
  skies: >
    sunny cloudy rainy windy foggy snowy clear stormy overcast drizzle

phrases:
  openers:
    - "Hi, "
    - "Hello! "
    - "Hey, "
    - "Hi there. "
    - "OK, "
    - "Now "
    - "And "
    - "So, "
    - "Quick question: "
    - "Thanks. "
    - "Please, "
    - "Great. Now "
    - "Pocket, "
    - "Question: "
  closers:
    - " Thanks!"
    - " Thank you."
    - " Please."
    - " Be brief."
    - " Answer briefly."
    - " Think step by step."
    - "\n"
    - " "
  system:
    - "You are a helpful assistant."
    - "You are (a/an) (helpful/friendly/concise/expert) (AI /coding /)assistant."
    - "Be (brief/concise/helpful/polite)."
    - "Answer (briefly/in English/in one sentence/the user's questions)."
    - "You are {}, an (assistant/agent) that helps with {}."
    - "Use the tools (when needed/provided/if you can)."
    - "Always (answer/respond/reply) (in/like a/with) {}."
  identity:
    - "(Who/What) (are/r) (you/u)"
    - "(Who/What) (exactly /)are you( exactly/ really/)"
    - "What('s/ is/s) your name"
    - "What (can/do) you do( for me/)"
    - "What (else /)can (you help me with/I ask you/I ask/I do here)"
    - "(Tell me about/Introduce/Describe) yourself"
    - "(Can/Could) you (introduce yourself/tell me about yourself/help me/help)"
    - "(What/Which) (model/LLM/AI/kind of model) (are you/is this/am I talking to)"
    - "Who (made/built/trained/created) you"
    - "Are you (MiniMax/ChatGPT/Claude/an AI/a robot/human/a real model/there/MiniMax-M3)"
    - "Who (am I talking to/is this)"
    - "What are your (skills/abilities/capabilities/limits)"
    - "What are you (good at/able to do/for/capable of)"
    - "(Hi/Hello/Hey/Hiya/Howdy/Yo/Greetings)( there/ Pocket/, world/ again//)"
    - "Good (morning/afternoon/evening)"
    - "(Help/Test/Ping/Say hello/Say hi)"
    - "How (are you/can you help me/do you work/are you doing)( today/)"
    - "Who are you(,/) and what can you do"
    - "(List/Show me/Tell me) (your skills/what you can do/who you are)"
  thanks:
    - "(Thanks/Thank you)( a lot/ very much/ so much//)"
    - "(Great/Nice/Cool/OK/Perfect), (thanks/thank you)"
    - "Cheers"
  other:
    - "(Write/Compose/Draft/Give me/Make up/Generate) (a/an/a short/a long/some) (poem/story/essay/haiku/email/song/function/script/program/list/summary/{}) (about/on/for/that/to/in) {}"
    - "What (is/are/was/were/does) (the /a //){}"
    - "What('s/ is) the (capital/meaning/population/name/size/best/price/{}) of {}"
    - "(Who/Where/When/Why/Which/How) (is/are/was/did/does/do/can/will/won/wrote/invented) {}"
    - "How (do I/to/can I/many/much/long/far/old/would you) {}"
    - "(Can/Could/Would/Will/Do/Did/Are/Have) you {}"
    - "(Explain/Describe/Summarize/Summarise/Translate/Define/List/Compare/Fix/Debug/Recommend/Name/Solve/Create/Count) {}"
    - "Tell me (about {}/a joke/a story/something/a fun fact/why {}/how {})"
    - "(I/We) (am/have/need/want/like/think/feel/was) {}"
    - "(Is/Are/Does/Should/Was) {}"
    - "What (time/day/year/date) is it( in {}/ today/ now/)"
    - "What do you (think/know) (of/about) {}"
    - "(Help me/Show me/Give me/Teach me/Find me/Let's/Please/My) {}"
    - "What happened in {}"
    - "{}"
    - "{}"
    - "{}"
  sum:
    - "What('s/ is/ is/s) {}"
    - "What is {}"
    - "{}"
    - "{}( =/=/ = ?/ equals)"
    - "(Calculate/Compute/Work out/Solve/Evaluate)(://) {}"
    - "How much is {}"
    - "(Can/Could) you (calculate/compute/work out/tell me/do) {}"
    - "What does {} (equal/make/come to)"
    - "(Tell me/I need/Give me/Do you know) {}"
    - "What('s/ is) the (result/value/answer) (of/to) {}"
    - "(Please calculate/What about) {}"
  add:
    - "(Add/Please add/Can you add/Sum) {} (and/to) {}"
    - "What('s/ is) the sum of {} and {}"
  subtract:
    - "(Subtract/Take) {1} from {0}"
  multiply:
    - "Multiply {} (by/and) {}"
    - "What('s/ is) the product of {} and {}"
  calculator:
    - "Use (the/your/a) (calculator/tool) (to compute/to work out/to calculate/for/on) {}"
    - "What is {}? Use the (calculator/tool)"
  weather:
    - "(What's/What is/Whats/How's/How is) the weather( like//) (in/in/for/at) {}( today/ now/ right now/ tomorrow///)"
    - "(Weather/Forecast/Temperature/Current weather) (in/for) {}( today/ please//)"
    - "(Get/Check/Tell me/Give me/Show me/Look up/Find) the (current //)(weather/forecast/temperature/weather forecast) (in/for) {}"
    - "(Can/Could) you (check/tell me/get) the weather (in/for) {}"
    - "Is it (raining/sunny/cold/hot/snowing/warm) in {}( today/ now/)"
    - "How (hot/cold/warm) is it in {}"
    - "What('s/ is) the (temperature/forecast/current weather) (in/for) {}"
    - "(Will it rain/Do I need an umbrella) in {}( today/ tomorrow/)"
    - "I('d like/ want) to know the weather in {}"
  file:
    - "(Read/Read/Open/Show/Show me/Print/Display/Cat/Load/Please read) (the file /file //){}"
    - "What('s/ is) (in/inside) (the file //){}"
    - "What does (the file //){} (say/contain)"
    - "(Can/Could) you (read/open/show me) (the file //){}( for me//)"
    - "(Show me/Read/Print/Get/What are) the contents of {}"
    - "(Read/Open) (the file //){} and (tell me what it says/summarize it/show it to me)"
    - "(Look at/Take a look at) {}"
  needle:
    - "The code word is {}"
    - "The code word is {}"
    - "The (secret /)(code word/codeword/password/passcode/pass key/passkey) is(://) {}"
    - "The (secret/magic) (word/code/number) is {}"
    - "(Remember/Note/By the way)(:/,/ that) the code word is {}"
    - "(Code word/Codeword/Password/Secret code): {}"
    - "(My/Our/Today's/Your) (code word/password/secret word) is {}"
  decoy:
    - "The (code/word/answer/key/number/name/secret/result) (was/of/for/in/has) {}"
    - "The (answer/name/result/value/plan/time) is {}"
    - "(A/No/This/That) (word/code) (is/means/and) {}"
    - "(Name/Note/Status/Id): {}"
  recall:
    - "What('s/ is/ is/ was) (the/the/my/our) (code word/code word/codeword/secret code/password/secret word/passkey/magic word/magic number)( again/ in the text/ in this document/ above///)"
    - "(Find/Tell me/Give me/Repeat/Recall/Say) the (code word/code word/secret code/password)( in this text/ in the document//)"
    - "(Do you remember/Can you find/Did you see) the (code word/password)"
    - "Which code word (is hidden here/was mentioned/did I give you)"
  picture:
    - "What('s/ is) (in /)(this/the) (picture/image)"
    - "What('s/ is) (this/that/it)"
    - "Describe (this/the) (picture/image/shape)"
    - "What (colour/color/shape/colour and shape/color and shape) is (this/it/the shape)"
    - "What do you see( here/)"
    - "Name the (colour/color) and (the /)shape"
    - "(Look at/Describe/Identify) this"

# For each kind of tool: the names that clients give it, then those of its parameter.
tools:
  weather:
    - get_weather get_weather get_current_weather weather getWeather weather_lookup fetch_weather get_forecast check_weather
    - city location city location place city_name query
  calculator:
    - calculator calculate calculator calc evaluate compute eval_expression math
    - expression expression expr formula input query
  file:
    - read_file read_file readFile Read read open_file get_file view_file cat
    - path path file_path filePath file file_name filename
  other:
    - search web_search Bash shell Write write_file Edit Grep Glob get_time send_email list_files get_stock_price translate
    - query command path pattern text to timezone symbol url id file_path
