"""Text models, through transformers. They compute in float32, since T5 overflows float16."""

import html
import importlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch

from latentmill.core.errors import JobError
from latentmill.encoders.models.pretrained import explained, quiet
from latentmill.encoders.weights.text_files import MODEL_CLASSES, TextFiles

BATCH_TOKENS = 2048


class TextEncoder:
    def __init__(self, files: TextFiles, device: torch.device) -> None:
        import transformers

        self._recipe, self._device = files.recipe, device
        self.cut_tasks: dict[str, int] = {}  # those met so far that are longer than `max_length`, and their tokens
        _check_packages(files)
        with quiet(transformers.logging):
            with explained(files.tokenizer):
                folder = files.tokenizer.path.parent
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, local_files_only=True, trust_remote_code=False
                )
            with explained(files.weights):
                self._model = _load_model(files).to(device).eval()

    def encode(self, tasks: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each task with its embedding, float32 [tokens, D], in any order."""
        tokenized = {task: self._tokens(task) for task in tasks}
        tokens = {task: ids for task, (ids, _) in tokenized.items()}
        # A batch holds texts of one length. It then needs no padding, and no text depends on the others.
        for length, group in groupby(sorted(tokens, key=lambda task: len(tokens[task])), lambda t: len(tokens[t])):
            alike, size = list(group), max(1, BATCH_TOKENS // length)
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                for task, values in zip(batch, self._forward([tokens[task] for task in batch]), strict=True):
                    yield task, values[tokenized[task][1]]

    def _tokens(self, task: str) -> tuple[list[int], slice]:
        """The model's input, and the rows of its output that are stored."""
        recipe = self._recipe
        text = task.lower() if recipe.lowercase else task
        text = text and recipe.template.replace("{task}", text)  # the empty text stays empty
        text = clean(text) if recipe.clean else text
        if (length := len(self._tokenizer(text, verbose=False)["input_ids"])) > recipe.max_length:
            self.cut_tasks[task] = length
        if not recipe.masked and self._tokenizer.pad_token_id is None:
            raise JobError(f"The tokenizer has no token to pad with. Leave `{recipe.key}.masked` out.")
        inputs = self._tokenizer(
            text,
            max_length=recipe.max_length,
            truncation=True,
            padding=False if recipe.masked else "max_length",
            return_attention_mask=True,
        )
        # A decoder's tokenizer may make nothing of the empty text, and a model needs one token.
        ids = inputs["input_ids"] or ([] if text else [self._tokenizer.eos_token_id])
        if not ids or None in ids or max(ids) >= self._model.config.get_text_config().vocab_size:
            raise JobError(
                f"The tokenizer does not fit the text encoder on the task {task!r}. Check `{recipe.key}.tokenizer`."
            )
        if not recipe.keep_mask or recipe.output == "projected":
            return ids, slice(None)
        real = np.flatnonzero(inputs["attention_mask"]).tolist() or [0]
        return ids, slice(real[0], real[-1] + 1)

    @torch.inference_mode()
    def _forward(self, ids: list[list[int]]) -> np.ndarray:
        layer = self._recipe.layer
        output = self._model(input_ids=torch.tensor(ids, device=self._device), output_hidden_states=layer is not None)
        if self._recipe.output == "projected":  # SigLIP's pooler ends in the space that it shares with pictures
            values = output.get("text_embeds", output.get("pooler_output"))[:, None]
        else:
            values = output.last_hidden_state if layer is None else output.hidden_states[layer]
        return values.cpu().numpy()


def clean(text: str) -> str:
    """Wan's prompt cleaning: repair the Unicode, unescape HTML twice, and collapse whitespace."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


def _check_packages(files: TextFiles) -> None:
    """Without these, transformers tries another reader of the tokenizer, and asks for that reader's package."""
    needed = {"sentencepiece": "sentencepiece", "google.protobuf": "protobuf"}
    for module, package in needed.items() if files.tokenizer.path.name == "spiece.model" else ():
        try:
            importlib.import_module(module)
        except ImportError:
            raise JobError(f"{files.tokenizer.path} needs {package}. Install it: pip install {package}") from None


def _load_model(files: TextFiles) -> Any:
    import transformers

    weights, folder = files.weights, files.weights.path.parent
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    name = MODEL_CLASSES.get(config.model_type, "AutoModel")
    if config.model_type == "clip":  # a whole CLIP model states the projection's width outside `text_config`
        config.text_config.projection_dim = config.projection_dim
    if name != "AutoModel":
        config = getattr(config, "text_config", config)
    if name == "CLIPTextModel" and files.recipe.output == "projected":
        name = "CLIPTextModelWithProjection"
    model, report = getattr(transformers, name).from_pretrained(
        folder,
        config=config,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        local_files_only=True,
        use_safetensors=".safetensors" in weights.path.name,  # the files that the recipe hashed, and no others
    )
    # A checkpoint of BERT's kind may lack the pooler, which no token passes through.
    if missing := sorted(tensor for tensor in report["missing_keys"] if not tensor.startswith("pooler.")):
        key = files.recipe.key
        raise JobError(f"{weights.path} has no tensor `{missing[0]}`. Check `{key}.weights` and `{key}.output`.")
    if name != "AutoModel":
        return model
    return model.get_encoder() if config.is_encoder_decoder else getattr(model, "text_model", model)
