// The conversation: sending it, taking in a reply, answering its calls, and keeping it.

import { streamChat } from "./api.js";
import { getDraft, setDraft, showProblem, startComposer } from "./composer.js";
import { byId, keep, recall } from "./dom.js";
import { count, duration } from "./format.js";
import { requestFor } from "./settings.js";
import { loadChat, newChat, saveChat } from "./store.js";
import { resultOf } from "./tools.js";
import { isEmpty, ReplyView, userNode, wireMessages } from "./turns.js";

const MOST_UNATTENDED_ROUNDS = 8;
const NEAR_END_PIXELS = 60;

let chat = newChat();
const views = new WeakMap();
let running = null; // the AbortController of the reply that is arriving
let acting = Promise.resolve(); // until that reply has ended and been dealt with
let saving = Promise.resolve();

export const currentChatId = () => chat.id;

// A reader who has scrolled up is left there.
function followingEnd(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function show(turn) {
  if (turn.calls) views.set(turn, new ReplyView(turn, { onResult: answerCall, onAgain: tryAgain }));
  followingEnd(() => byId("messages").append(turn.calls ? views.get(turn).node : userNode(turn, resend)));
}

function add(turn) {
  chat.turns.push(turn);
  show(turn);
}

function removeLast() {
  byId("messages").lastChild.remove();
  return chat.turns.pop();
}

function showState() {
  byId("welcome").hidden = chat.turns.length > 0;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function settle() {
  showState();
  const own = chat;
  saving = saveChat(own).then(
    () => own === chat && keep("sessionStorage", "chat", own.id),
    (error) => showProblem(`This chat cannot be kept in the browser: ${error?.message || "its storage is full"}`),
  );
}

async function stopReplying() {
  running?.abort();
  await acting;
  await saving;
}

function showChat(next) {
  chat = next;
  keep("sessionStorage", "chat", chat.id);
  byId("messages").replaceChildren();
  for (const turn of chat.turns) {
    show(turn);
    views.get(turn)?.show(false);
  }
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  showProblem("");
  showState();
}

// Without an id, a new one.
export async function openChat(id) {
  await stopReplying();
  showChat((id && (await loadChat(id))) || newChat());
  byId("show-chat").click();
}

function takeDelta(turn, delta) {
  turn.reasoning += delta.reasoning_content ?? "";
  turn.text += delta.content ?? "";
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    turn.calls[index] ??= { id, name: part.name, arguments: "" };
    turn.calls[index].arguments += part.arguments ?? "";
  }
}

function describeReply(usage, finish, [asked, first, last]) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [
    finish === "length" && "Cut off at the limit",
    `${count(usage.completion_tokens)} tokens`,
    last - first > 250 && `${count((usage.completion_tokens * 1000) / (last - first))} tokens/s`,
    first && `first in ${duration((first - asked) / 1000)}`,
    cached > 0 && `${count(cached)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function isWhole(call) {
  try {
    return Boolean(JSON.parse(call.arguments));
  } catch {
    return false;
  }
}

async function receive(turn, request, signal) {
  const view = views.get(turn);
  const times = [performance.now()];
  let finish, frame;
  const draw = (streaming) => {
    cancelAnimationFrame(frame);
    frame = undefined;
    followingEnd(() => view.show(streaming));
  };
  draw(true);
  try {
    for await (const { choices, usage, prompt_progress: progress } of streamChat(request, signal)) {
      if (usage) turn.note = describeReply(usage, finish, times);
      if (progress) followingEnd(() => view.showProgress(progress));
      if (progress || !choices.length) continue;
      takeDelta(turn, choices[0].delta);
      finish = choices[0].finish_reason;
      if (!isEmpty(turn)) times[1] ??= performance.now();
      times[2] = performance.now();
      frame ??= requestAnimationFrame(() => draw(true));
    }
    for (const call of turn.calls) call.result = resultOf(call);
  } catch (error) {
    turn.note = signal.aborted ? "Stopped" : "Failed";
    if (!signal.aborted) throw error;
  } finally {
    turn.calls = turn.calls.filter((call) => finish && isWhole(call));
    settle();
    await saving; // so that a reply which looks finished outlasts a reload
    draw(false);
  }
}

const isAnswered = (turn) => turn.calls.length > 0 && turn.calls.every((call) => call.result !== undefined);

// Returns whether the server began a reply.
async function reply() {
  const own = (running = new AbortController());
  let turn;
  showProblem("");
  settle();
  try {
    for (let round = 0; round === 0 || (isAnswered(turn) && !own.signal.aborted); ++round) {
      if (round === MOST_UNATTENDED_ROUNDS) throw new Error("the model keeps calling tools; send a message to go on");
      const request = requestFor(chat.turns.flatMap(wireMessages));
      add((turn = { reasoning: "", text: "", calls: [], note: "" }));
      await receive(turn, request, own.signal);
    }
  } catch (error) {
    showProblem(error instanceof TypeError ? "The server cannot be reached." : `The reply failed: ${error.message}`);
    return Boolean(turn) && !isEmpty(turn);
  } finally {
    if (running === own) running = null;
    settle();
  }
  return true;
}

async function sendMessage(message) {
  const last = chat.turns.at(-1);
  for (const call of last?.calls ?? []) call.result ??= "The user gave no result.";
  views.get(last)?.show(false);

  const place = chat.turns.length;
  add(message);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  if ((await reply()) || chat.turns.length > place + 2) return;

  // A message that was refused would spoil every later request, so it goes back to be mended.
  while (chat.turns.length > place) removeLast();
  const typed = getDraft();
  setDraft({
    text: [message.text, typed.text].filter(Boolean).join("\n"),
    pictures: [...message.pictures, ...typed.pictures],
    files: [...message.files, ...typed.files],
  });
  settle();
}

export function send() {
  const message = getDraft();
  setDraft({ text: "" });
  acting = sendMessage(message);
}

// An edit goes on in a chat of its own, so what followed the old message is not lost.
async function resend(turn, text) {
  await stopReplying();
  const place = chat.turns.indexOf(turn);
  if (place >= 0) showChat(newChat(chat.turns.slice(0, place)));
  acting = sendMessage({ ...turn, text });
}

function answerCall(call, result) {
  const turn = chat.turns.at(-1);
  call.result = result;
  views.get(turn).show(false);
  if (isAnswered(turn)) acting = reply();
  else settle();
}

function tryAgain() {
  if (running) return;
  removeLast();
  acting = reply();
}

export async function startChat() {
  byId("stop").onclick = () => running?.abort();
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
  });
  byId("new-chat").onclick = async () => {
    await openChat();
    byId("draft").focus();
  };
  startComposer(send);
  const id = recall("sessionStorage", "chat");
  const kept = id && (await loadChat(id).catch(() => undefined));
  if (kept && !chat.turns.length) showChat(kept);
}
