"""Training data: the user's files become files of tokens, read as a shuffled stream of samples."""

from viceroy.train.data.corpus import Corpus
from viceroy.train.data.loading import prepare
from viceroy.train.data.samples import IGNORED, Samples

__all__ = ["IGNORED", "Corpus", "Samples", "prepare"]
