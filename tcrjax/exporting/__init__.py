"""Write an eraser for another runtime, and try the result before it gets its name."""

from ._card import FOLDER_CARD, card_path, scrubbed_card, steered_card
from ._check import ExportCheck, check_export
from ._export import export
from ._sentences import SENTENCES
