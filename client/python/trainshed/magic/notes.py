"""What goes with the variables, from the notebook to the job and back."""

from dataclasses import dataclass, field

from trainshed.state.own_modules import Import
from trainshed.state.settings import Settings

RUNNER = "trainshed.magic.runner"
INPUT_FOLDER = "cell"
# Among a spare job's inputs: the modules to import, and the variables to set first, in JSON.
SPARE_ORDERS = "spare.json"
# How long a spare job waits for a cell.
SPARE_SECONDS = 600
OUTPUT_FOLDER = ".trainshed/cell"
# The cell's last value travels as a variable that no code can name.
LAST_VALUE = "the cell's value"

# A value's pictures by MIME type, and their metadata.
Bundle = tuple[dict[str, object], dict[str, object]]


@dataclass
class Request:
    # Plain Python: IPython's syntax has been turned into calls.
    source: str
    filename: str
    settings: Settings
    submodules: list[str]
    import_path: list[str]
    # Of the user's own modules, if the cell uses any.
    imports: dict[str, Import]


@dataclass
class Reply:
    settings: Settings
    submodules: list[str]
    deleted: list[str]
    # For the user: what did not come back, or not whole.
    warnings: list[str] = field(default_factory=list)
    # The variable that is the cell's last value, or if it cannot travel, its pictures.
    value_name: str | None = None
    value_bundle: Bundle | None = None
    # What a spare job should import for the next cell.
    libraries: list[str] = field(default_factory=list)
