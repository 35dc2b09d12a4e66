"""TRL's own client and rollout code against the server, and the example that teaches Pocket."""

import asyncio
import multiprocessing
import os
import queue
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from admin import KEY, admin_flags, ask
from conftest import ROOT
from reference.model import load_model

POCKET = ROOT / "models/pocket"
STEPS = 4
TEMPERATURE = 1.5


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl.trainer.async_grpo_trainer")


def rollout_loop(trl, config, tokenizer, version):
    unused = ["token_allowance", "heartbeat_value", "failed_event", "exception_info_queue"]
    return trl.AsyncRolloutLoop(
        config,
        model_name="pocket",
        dataset=[],
        reward_funcs=[len],
        processing_class=tokenizer,
        eos_token_ids=[],
        rollout_buffer=queue.Queue(),
        model_version_value=version,
        metrics_queue=queue.Queue(),
        lora_name="trl-policy",
        **dict.fromkeys(unused),
    )


async def sample(loop, prompt, count):
    import aiohttp

    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        return await asyncio.gather(*(loop.generate_one_turn(prompt) for _ in range(count)))


def logprobs_of(model, turn):
    """As a trainer has them, over the tokens that the server drew from."""
    logits = model(input_ids=torch.tensor([turn.prompt_ids + turn.output_ids[:-1]])).logits[
        0, len(turn.prompt_ids) - 1 :
    ]
    if turn.output_sampling_mask:
        kept = torch.stack(
            [torch.isin(torch.arange(logits.shape[1]), torch.tensor(mask)) for mask in turn.output_sampling_mask]
        )
        logits = logits.masked_fill(~kept, -torch.inf)
    return (logits / TEMPERATURE).log_softmax(-1).gather(1, torch.tensor(turn.output_ids)[:, None])[:, 0]


@pytest.mark.parametrize("top_k", [0, 8], ids=["completions", "generate"])
def test_trl_samples_and_swaps_adapters_for_several_steps(serve, trl, tmp_path, top_k):
    flags = ["--max-loras", 3, "--max-lora-rank", 8, "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    with serve(
        "--device", "cpu", "--max-model-len", 1024, "--api-key", "other", *admin_flags(tmp_path), *flags
    ) as server:
        config = trl.AsyncGRPOConfig(
            output_dir=tmp_path,
            use_cpu=True,
            bf16=False,
            vllm_server_base_url=server.url.replace("//", f"//trl:{KEY}@"),
            max_staleness=1,
            max_completion_length=12,
            temperature=TEMPERATURE,
            top_k=top_k,
        )
        accelerator = trl.Accelerator(cpu=True)
        torch.manual_seed(0)
        random.seed(0)  # TRL draws each request's seed
        model = trl.get_peft_model(load_model(POCKET, torch.float32), trl.LoraConfig(r=8, target_modules="all-linear"))
        optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
        client = trl.AsyncVLLMClient(config.vllm_server_base_url, timeout=60)
        client.wait_for_server_ready()
        assert (client.get_max_model_len(), client.get_dtype(), client.get_world_size()) == (1024, "torch.bfloat16", 1)
        assert trl.select_adapter_sync(client.get_server_info(), model, config)

        # The trainer itself needs a GPU's attention, so this stands for it in its own method that sends an adapter.
        version = multiprocessing.Value("i", 0)
        trainer = SimpleNamespace(
            args=config, accelerator=accelerator, model=model, model_version=0, vllm_client=client
        )
        vars(trainer).update(_lora_dir=str(tmp_path), _lora_name="trl-policy", _adapter_name="default")
        trainer.rollout_worker = SimpleNamespace(update_model_version=lambda new: setattr(version, "value", new))
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(POCKET / "tokenizer.json"))
        loop = rollout_loop(trl, config, tokenizer, version)
        prompt = tokenizer.encode("Once upon a time")

        for step in range(STEPS):
            trl.AsyncGRPOTrainer._sync_weight_lora(trainer, time.time())
            turns = asyncio.run(sample(loop, prompt, 8))
            assert all(bool(turn.output_sampling_mask) == bool(top_k) for turn in turns)
            served = torch.tensor([score for turn in turns for score in turn.output_log_probs])
            own = torch.cat([logprobs_of(model, turn) for turn in turns])
            with model.disable_adapter(), torch.no_grad():
                base = torch.cat([logprobs_of(model, turn) for turn in turns])
            error, base_error = ((served - scores.detach()).abs() for scores in (own, base))
            print(f"step {step}: {error.mean():.4f} from the policy, {base_error.mean():.4f} from the base")
            # A flipped choice of expert moves a few tokens a lot, and so the mean.
            assert error.median() < 0.05
            assert step == 0 or error.mean() < base_error.mean() / 4
            own.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        names = [entry["id"] for entry in ask(server, "/v1/models", method="GET")["data"]]
        assert names == ["pocket", f"trl-policy-v{STEPS - 1}", f"trl-policy-v{STEPS}"]


def test_the_example_teaches_pocket_and_both_versions_answer(serve, tmp_path):
    pytest.importorskip("peft")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tools"), str(ROOT / ".deps/trainers")])}
    subprocess.run([sys.executable, "-m", "pocket.teach", tmp_path], env=environment, check=True)
    with serve("--device", "cpu", "--enable-lora", "--lora-modules", f"scholar={tmp_path}") as server:

        def answer(model):
            body = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
            return server.post("/v1/chat/completions", body | {"temperature": 0})["choices"][0]["message"]["content"]

        assert answer("scholar") == "It is Paris."
        assert "Paris" not in answer("pocket")
