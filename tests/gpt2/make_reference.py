"""Prints reference.json, from Hugging Face transformers: python make_reference.py MODEL_FOLDER [STRIDE].

It keeps every STRIDE-th logit of each greedy step. A stride of 1 makes the test compare them all.
"""

import json
import sys

import torch
import transformers

PROMPT = "Alan Turing theorized that computers would one day become"
STEPS = 32
TEXTS = [
    "Hello, world!",
    "I'm sure they'll say it's what we'd DON'T've",
    "  two  spaces,\ta tab,\r\n\r\nblank lines   ",
    "In 2024, 3.14159 was ½ of x² = ٣٤ Ⅷ",
    "naïve cafe\u0301 Straße Ελληνικά русский",
    "日本語のテキスト、한국어。हिन्दी עברית",
    "👩‍👩‍👧 🇫🇷🙂!",
    "no\u00a0break\u2003 em\u0085\u0085next\u180e\u180e \u200bzero \x1c\x1f\x00",
    "end <|endoftext|> start<|endoftext|><|endoftext",
    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa =========",
]


def main() -> None:
    folder = sys.argv[1]
    stride = int(sys.argv[2]) if len(sys.argv) > 2 else 7001
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float().eval()
    ids = tokenizer.encode(PROMPT)
    steps = []
    for _ in range(STEPS):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int(logits.argmax()))
        sampled = [round(value, 5) for value in logits[::stride].tolist()]
        steps.append({"token": ids[-1], "best": round(float(logits.max()), 5), "logits": sampled})
    texts = [{"text": text, "ids": tokenizer.encode(text)} for text in TEXTS]

    print(f'{{"transformers": "{transformers.__version__}", "prompt": "{PROMPT}", "stride": {stride},')
    for name, rows, end in (("texts", texts, ","), ("steps", steps, "}")):
        print(f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "]" + end)


if __name__ == "__main__":
    main()
