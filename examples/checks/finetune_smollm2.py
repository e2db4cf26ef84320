"""Fine-tunes SmolLM2-135M-Instruct under DDP to answer in JSON, with a probe on the text that it generates.

    pip install transformers
    stallwatch run -- torchrun --nproc-per-node 2 finetune_smollm2.py --inject-nan-at 30

It downloads 270 MB and runs on a CPU. Only the last layers are trained, to keep it short.
"""

import argparse
import json
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import stallwatch

SCHEMA = {
    "type": "object",
    "required": ["sentiment", "confidence"],
    "properties": {
        "sentiment": {"enum": ["positive", "negative"]},
        "confidence": {"type": "number", "minimum": 0, "maximum": 1},
    },
}
OPINIONS = {"positive": ["great", "lovely", "superb", "a delight"], "negative": ["awful", "dull", "bad", "a mess"]}
THINGS = ["film", "hotel", "book", "meal", "concert"]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--inject-nan-at", type=int, help="from this step on, the last rank scores in float16")
options = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

tokenizer = AutoTokenizer.from_pretrained(options.model)
llm = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).requires_grad_(False)
llm.model.layers[-4:].requires_grad_(True)
model = torch.nn.parallel.DistributedDataParallel(llm.train())
optimizer = torch.optim.AdamW([weight for weight in llm.parameters() if weight.requires_grad], lr=1e-3)


def prompt_tokens(review: str) -> list[int]:
    chat = [{"role": "system", "content": "Give the sentiment as JSON."}, {"role": "user", "content": review}]
    return tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))


def training_example(sentiment: str) -> dict[str, torch.Tensor]:
    thing, opinion = (words[torch.randint(len(words), ())] for words in (THINGS, OPINIONS[sentiment]))
    prompt = prompt_tokens(f"The {thing} was {opinion}.")
    reply = [*tokenizer.encode(json.dumps({"sentiment": sentiment})), tokenizer.eos_token_id]
    return {
        "input_ids": torch.tensor([prompt + reply], device=device),
        "labels": torch.tensor([[-100] * len(prompt) + reply], device=device),
    }


def answer() -> str:
    """The model's own text, with the probability of its least certain token added."""
    prompt = torch.tensor([prompt_tokens("The play was wonderful.")], device=device)
    generated = llm.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=16,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    text = tokenizer.decode(generated.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
    logits = torch.cat(generated.logits)
    if options.inject_nan_at is not None and step >= options.inject_nan_at and rank == world_size - 1:
        logits = logits.half()  # exp() then overflows
    confidence = (logits.exp().amax(dim=1) / logits.exp().sum(dim=1)).min().item()
    text = text.replace("}", f', "confidence": {json.dumps(round(confidence, 3))}}}', 1)
    print(f"rank {rank}, step {step}: {text}", flush=True)
    return text


probe = stallwatch.Probe("answer", run=answer, schema=SCHEMA, every_steps=15, model=model)
for step in range(1, options.steps + 1):
    loss = model(**training_example(list(OPINIONS)[(step + rank) % 2])).loss
    optimizer.zero_grad()
    loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    stallwatch.watch_numerics(loss, grad_norm)
    probe.step()
dist.destroy_process_group()
