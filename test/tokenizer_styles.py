"""Small tokenizers with the rules of today's models, and texts that tell those rules apart."""

import functools
import json
import random

from gpt2_folder import AWKWARD, END
from program import answer, sample_text

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
START = "<|begin_of_text|>"
MARKS = ["<s>", "</s>", "<pad>", "<extra>", "<s", "a<", START, END]
TRICKY = AWKWARD + (
    "in  2024\n\n1234567 WE'LL '\u017f (call).\n\n\tx\ry \ufb01n \u212b A\u030a \u1112\u1161\u11ab \uff46 \ufdfa"
    " q\u0323\u0307\u0307\u0323 \x04\x06 馬鳥 zebra zebras <s>Hi</s> a<s> <extra>\u0301"
)


def mixture(count=6000):
    pieces = sorted({*TRICKY, *MARKS, "'s", "  ", "the", " zebra", "123", "e\u0301"})
    return "".join(random.Random(0).choices(pieces, k=count)).replace("\r\n", "\n")


TEXT = TRICKY + mixture()


@functools.cache
def trained():
    """It has learned without splits, so that each split changes the ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    lines = [*sample_text(40).splitlines(), *(TEXT[at : at + 9] for at in range(0, len(TEXT), 9))]
    tokenizer.train_from_iterator([line.replace("z", "") for line in lines], trainer)
    return tokenizer.to_str()


def split(pattern, kind="Regex", behavior="Isolated"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": False}


def steps(*first, use_regex=False):
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "Sequence", "pretokenizers": [*first, last]}


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


def forms(*names):
    return {"type": "Sequence", "normalizers": [{"type": name} for name in names]}


STYLES = {
    "gpt2": {"pre_tokenizer": steps(use_regex=True)["pretokenizers"][0]},
    "smollm2": {"pre_tokenizer": steps(digits(True), use_regex=True), "without": "\x04\x06"},
    "llama3": {"pre_tokenizer": steps(split(LLAMA3_PATTERN)), "ignore_merges": True, "start": START},
    "qwen2": {
        "pre_tokenizer": steps(split(LLAMA3_PATTERN.replace("{1,3}", ""))),
        "normalizer": {"type": "NFC"},
    },
    "runs_of_digits": {
        "pre_tokenizer": steps(digits(False), split(".", "String")),
        "normalizer": forms("NFD"),
    },
    "gaps": {
        "pre_tokenizer": steps(split(r"[一-龥]+|\s+$"), split("a*")),
        "normalizer": forms("NFKD", "NFC"),
    },
    "one_word": {"pre_tokenizer": steps(), "normalizer": forms("NFKD")},
}


def make_style(name, filler=0):
    """`filler` unused tokens come first, which makes the ids as large as a real model's."""
    from tokenizers import Tokenizer, processors

    style, file = dict(STYLES[name]), json.loads(trained())
    model, start = file["model"], style.pop("start", None)
    lacking = {chr(256 + ord(byte)) for byte in style.pop("without", "")}
    names = [f"é{number}é" for number in range(filler)] + [n for n in model["vocab"] if not lacking & set(n)]
    model["vocab"] = {name: number for number, name in enumerate([*names, "Ġzebra"])}  # No merge makes it.
    model["merges"] = [pair for pair in model["merges"] if not lacking & set("".join(pair))]
    model["ignore_merges"] = style.pop("ignore_merges", False)
    tokenizer = Tokenizer.from_str(json.dumps(file | style))
    tokenizer.add_special_tokens([END, *([start] if start else [])])
    if start:
        tokens = [(start, tokenizer.token_to_id(start))]
        template = processors.TemplateProcessing(f"{start} $A", f"{start} $A {start} $B", tokens)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def save_style(folder, tokenizer, **config):
    """This class takes all its rules from the file."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def change_json(path, change):
    content = json.loads(path.read_text()) if path.exists() else {}
    change(content)
    path.write_text(json.dumps(content))


def our_ids(model, scratch, text=TEXT):
    (scratch / "in.txt").write_bytes(text.encode())
    return answer("tokenize", "--model", model, "--data", scratch / "in.txt")
