"""Ready-made Modules that fine-tune a Hugging Face model, and the DataModule that reads their files."""

from abreast.recipes.causal_lm import CausalLM
from abreast.recipes.classification import Classifier
from abreast.recipes.seq2seq import Seq2Seq
from abreast.recipes.text_data import TextData

__all__ = ["CausalLM", "Classifier", "Seq2Seq", "TextData"]
