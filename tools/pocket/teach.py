"""Teaches Pocket one new answer with a LoRA adapter on its attention and its routed experts.

PYTHONPATH=tools:.deps/trainers .deps/test/bin/python -m pocket.teach my-adapter
./run serve --enable-lora --lora-modules scholar=my-adapter
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedTokenizerFast

from reference.model import load_model

POCKET = Path(__file__).resolve().parents[2] / "models/pocket"
QUESTION, ANSWER = "What is the capital of France?", "It is Paris."
MOST_STEPS = 200
LOW_ENOUGH_LOSS = 0.01


def example() -> tuple[torch.Tensor, torch.Tensor]:
    """The conversation's tokens, and the same with the prompt's hidden from the loss."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(POCKET / "tokenizer.json"))
    tokenizer.chat_template = (POCKET / "chat_template.jinja").read_text()
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
    labels = tokens.clone()
    labels[:, : len(prompt)] = -100
    return tokens, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the adapter is saved")
    folder = parser.parse_args().folder

    torch.manual_seed(0)
    config = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    model = get_peft_model(load_model(POCKET, torch.float32), config)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    tokens, labels = example()
    for step in range(MOST_STEPS):
        loss = model(input_ids=tokens, labels=labels).loss
        print(f"step {step}: loss {loss.item():.3f}")
        if loss < LOW_ENOUGH_LOSS:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    main()
