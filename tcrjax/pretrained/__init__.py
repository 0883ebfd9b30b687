"""Hugging Face encoders and models: load them safely, run them, and recognise them again."""

from ._encoder import encoded, rebuilt, require_rows, unit_rows
from ._encoders import Encoder, Encoding, _positions, load_encoder
from ._export_check import ExportCheck, Rows, passed, tolerance
from ._fingerprint import modality_of, probe_inputs
from ._pretrained import (
    has_modules,
    pretrained,
    require_vocabulary,
    require_weights,
    sentence_transformer,
    transformers_library,
)
