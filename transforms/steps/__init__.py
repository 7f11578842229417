"""The built-in steps: a module for each kind, and one line here for each step."""

from shardmill.transforms.step import Step
from shardmill.transforms.steps.bucketize import Bucketize
from shardmill.transforms.steps.cast import Cast
from shardmill.transforms.steps.clip import Clip
from shardmill.transforms.steps.compute import Compute
from shardmill.transforms.steps.concat import Concat
from shardmill.transforms.steps.date_part import DatePart
from shardmill.transforms.steps.encoding import CountEncode, TargetEncode
from shardmill.transforms.steps.hashing import Cross, HashBucket
from shardmill.transforms.steps.hot import MultiHot, OneHot
from shardmill.transforms.steps.images import DecodeImage, Patches
from shardmill.transforms.steps.impute import Impute
from shardmill.transforms.steps.log1p import Log1p
from shardmill.transforms.steps.map_values import MapValues
from shardmill.transforms.steps.masks_and_boxes import DecodeMask, ResizeBoxes
from shardmill.transforms.steps.normalize import Normalize
from shardmill.transforms.steps.scaling import MinMax, Rescale, ZScore
from shardmill.transforms.steps.sequences import AddTokens, Pad, Truncate
from shardmill.transforms.steps.spectra import LogMel, Mfcc
from shardmill.transforms.steps.subwords import Subwords
from shardmill.transforms.steps.tf_idf import TfIdf
from shardmill.transforms.steps.tokenize import Ngrams, Tokenize
from shardmill.transforms.steps.vocabulary import Vocabulary

_ALL: list[type[Step]] = [
    AddTokens,
    Bucketize,
    Cast,
    Clip,
    Compute,
    Concat,
    CountEncode,
    Cross,
    DatePart,
    DecodeImage,
    DecodeMask,
    HashBucket,
    Impute,
    Log1p,
    LogMel,
    MapValues,
    Mfcc,
    MinMax,
    MultiHot,
    Ngrams,
    Normalize,
    OneHot,
    Pad,
    Patches,
    Rescale,
    ResizeBoxes,
    Subwords,
    TargetEncode,
    TfIdf,
    Tokenize,
    Truncate,
    Vocabulary,
    ZScore,
]
STEPS = {step.name: step for step in _ALL}
# Other ways to write a step's name.
SPELLINGS = {
    "bucketise": "bucketize",
    "date_parts": "date_part",
    "normalise": "normalize",
    "tfidf": "tf_idf",
    "tokenise": "tokenize",
}
