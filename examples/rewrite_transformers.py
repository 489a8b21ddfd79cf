"""Rewrite a Hugging Face model, and check that greedy generation gives the same tokens."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_compiler


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="an id or a folder"
    )
    parser.add_argument("--prompt", default="A mixture-of-experts layer is")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(device)

    def generate() -> list[int]:
        return model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)[0].tolist()

    expected = generate()
    start = time.perf_counter()
    report = moe_compiler.rewrite(model)
    print(f"{report}\nrewritten in {time.perf_counter() - start:.1f} s\n")
    tokens = generate()
    print(tokenizer.decode(tokens))
    print(
        "\nsame tokens as the original" if tokens == expected else f"\nthe original gave:\n{tokenizer.decode(expected)}"
    )
    return int(tokens != expected or not report.fused)


if __name__ == "__main__":
    sys.exit(main())
