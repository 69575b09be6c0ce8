"""What the scheduler holds: the loaded models, the rows at each stage, and the byte budget that they share."""

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.scheduling.batch import Batch
from mlx_notebook.engine.scheduling.disk_cache import DiskCache
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.engine.scheduling.lookahead import Lookahead
from mlx_notebook.protocol.backend import EngineSettings

# Free memory must hold this many more tokens of each reply, and a share of its cache, which is copied as it grows.
TOKENS_AHEAD, COPIED_SHARE = 1024, 1 / 8


class SchedulerState:
    """A row goes from `waiting` to `prefilling`, `ready` and a batch, and can end anywhere on the way."""

    def __init__(self, settings: EngineSettings) -> None:
        self.models: dict[ModelFiles, LoadedModel] = {}
        self.waiting: list[Row] = []
        self.prefilling: list[Row] = []
        self.ready: list[Row] = []
        self.batches: list[Batch] = []
        # Whether a waiting row may be able to start or has ended. While not, a step spends no time on those rows.
        self.queue_needs_a_look = False
        self.lookahead = Lookahead()
        self.store = KVStore(0)
        self.disk = DiskCache()
        self.configure(settings)

    @property
    def running(self) -> list[Row]:
        """The rows that have a cache."""
        return [*self.prefilling, *self.ready, *(row for batch in self.batches for row in batch.members)]

    @property
    def growing(self) -> list[Row]:
        """The rows that are writing their replies."""
        return [row for batch in self.batches for row in batch.rows if not row.ending]

    def configure(self, settings: EngineSettings) -> None:
        self.settings, self.queue_needs_a_look = settings, True
        self.disk.limit = settings.disk_cache_bytes
        weights = sum(model.runner.status.weight_bytes for model in self.models.values())
        self.budget = device().default_cache_bytes(weights) if settings.cache_bytes is None else settings.cache_bytes
        self.fit_store()

    def load(self, files: ModelFiles) -> LoadedModel:
        """Load a model's weights, which shrinks the default budget."""
        self.models[files] = LoadedModel(files)
        self.configure(self.settings)
        return self.models[files]

    def free(self, files: ModelFiles) -> None:
        """Free a model that has no rows, and its stored KV unless the same weights are loaded under another name."""
        model = self.models.pop(files, None)
        self.lookahead.drop(files)
        if self.disk.read and self.disk.read.model is model:
            self.disk.drop_read()
        if model and all(other.weights != model.weights for other in self.models.values()):
            self.store.drop(model.weights)
        self.configure(self.settings)

    def reserved_bytes(self) -> int:
        """The part of the budget that running rows need, and the row that is reading its prefix from disk."""
        reading = [self.disk.read.row] if self.disk.read else []
        unbatched = sum(self.row_bytes(row) for row in (*reading, *self.prefilling, *self.ready))
        shared = sum(model.runner.shared_bytes(self.unbatched_rows(files)) for files, model in self.models.items())
        return (
            self.lookahead.reserved_bytes + unbatched - shared + sum(batch.reserved_bytes() for batch in self.batches)
        )

    def unbatched_rows(self, files: ModelFiles) -> list[Row]:
        """One model's rows that have a cache and are in no batch yet."""
        return [row for row in (*self.prefilling, *self.ready) if row.files is files and row.cache]

    def row_bytes(self, row: Row) -> int:
        """What a row needs while it is in no batch. One that scores texts needs room for a branch too."""
        runner, scoring = self.models[row.files].runner, row.prepared.scoring
        branch = runner.branch_bytes(len(row.tokens), scoring.longest) if scoring else 0
        return runner.cache_bytes(len(row.tokens)) + branch

    def bytes_to_grow(self) -> int:
        """The free memory that the growing rows need, to go on for a while."""
        total = 0.0
        for row in self.growing:
            runner, length = self.models[row.files].runner, len(row.tokens)
            ahead, held = min(TOKENS_AHEAD, row.prepared.limit - row.generated), runner.cache_bytes(length)
            total += runner.cache_bytes(length + ahead) - held + COPIED_SHARE * (held - runner.uncopied_bytes(length))
        return int(total)

    def fit_store(self) -> None:
        """Give the store whatever part of the budget the running rows leave."""
        self.store.resize(self.budget - self.reserved_bytes())
