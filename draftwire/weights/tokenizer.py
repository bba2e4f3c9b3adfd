"""A checkpoint's tokenizer, from whichever files it is published as."""

from typing import Any

from transformers import AutoTokenizer

from draftwire.weights.repository import Repository

VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")  # the best first
COMPANIONS = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(model: Repository) -> Any:
    if not model.has(*VOCABULARIES):
        raise model.refusal(f"it has no tokenizer ({', '.join(VOCABULARIES)})")
    files = [name for name in VOCABULARIES + COMPANIONS if (model.folder / name).is_file()]
    is_tekken = files[0] == "tekken.json"
    if files[0] == "tokenizer.model":
        from sentencepiece import SentencePieceProcessor  # gpu-check may run without it

        try:  # transformers takes a damaged one for tiktoken's, or for a smaller vocabulary
            SentencePieceProcessor(str(model.folder / files[0]))
        except RuntimeError as error:
            raise model.damage(files[0], ValueError("it is no SentencePiece model")) from error
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            model.folder,
            trust_remote_code=False,
            mistral_format=False,  # mistral-common's own tokenizer cannot be guided
            **({"fix_mistral_regex": False} if is_tekken else {}),  # its regex is the true one
        )
    except ImportError:
        raise
    except Exception as error:
        # Its errors name no file. Most damage leaves one that does not parse.
        for name in files:
            if name.endswith(".json"):
                model.read_json(name)
        suspects = [files[0], *(name for name in files if name in COMPANIONS)]
        raise model.damage(" or ".join(suspects), error) from error
    if is_tekken and not tokenizer.bos_token:  # the format fixes these, and the converter does not
        tokenizer.bos_token, tokenizer.eos_token = "<s>", tokenizer.eos_token or "</s>"
        tokenizer.add_bos_token = True
    return tokenizer
