"""Tiny text encoders of the real architectures with tokenizers of their own, and episodes that have tasks."""

import string

import torch
import transformers

from support.checkpoints import seeded

_T5 = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
_CLIP = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LETTERS = string.ascii_letters + "&;:{}"


def save_text_model(folder, kind, tokenizer_folder=None):
    """Returns transformers' own model and tokenizer. Each letter is a token."""
    if kind == "clip":
        names = [*_LETTERS, *(letter + "</w>" for letter in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = transformers.CLIPTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=[])
        ends = {"bos_token_id": len(names) - 2, "eos_token_id": len(names) - 1}
        text = _CLIP | ends | {"vocab_size": len(names), "max_position_embeddings": 24}
        vision = _CLIP | {"image_size": 8, "patch_size": 4}
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=6)
        model = seeded(transformers.CLIPModel, config=config)
    else:
        names = ["<pad>", "</s>", "<unk>", "▁", *_LETTERS]
        tokenizer = transformers.T5Tokenizer(vocab=[(name, -1.0) for name in names], extra_ids=0)
        prefix = kind.upper()
        config = getattr(transformers, f"{prefix}Config")(vocab_size=len(names), **_T5)
        model = seeded(getattr(transformers, f"{prefix}EncoderModel"), config=config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(tokenizer_folder or folder)
    return model.eval(), tokenizer


@torch.no_grad()
def plain_embedding(model, tokenizer, text, max_length, masked=True, projected=False):
    """As pipelines do it: pad to `max_length`, run, and cut off the padding."""
    inputs = tokenizer([text], padding="max_length", max_length=max_length, truncation=True, return_tensors="pt")
    encoder = getattr(model, "text_model", model)
    output = encoder(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask if masked else None)
    if projected:
        return model.text_projection(output.pooler_output).numpy()
    return output.last_hidden_state[0, : int(inputs.attention_mask.sum()) if masked else None].numpy()


def set_task(episode, task):
    path = episode.with_suffix(".pt")
    torch.save(torch.load(path) | {"task": task}, path)


def write_tasks(root, episodes, tasks):
    root.mkdir()
    for index, (episode, task) in enumerate(zip(episodes, tasks, strict=True)):
        tensors = {key: torch.from_numpy(values) for key, values in episode.items()}
        torch.save(tensors | ({"task": task} if task else {}), root / f"ep_{index}.pt")
    return root
