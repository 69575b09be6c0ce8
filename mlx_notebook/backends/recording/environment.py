"""The variables through which pytest and `mlx-notebook refresh` steer a kernel."""

MODES = ("auto", "replay", "verify")

MODE = "MLX_NOTEBOOK_MODE"  # overrides the notebook's mode
DEFAULT_MODE = "MLX_NOTEBOOK_DEFAULT_MODE"  # for a notebook that names none
JOURNAL = "MLX_NOTEBOOK_JOURNAL"  # a file that gets a JSON line for each reply under a recording
REFRESH = "MLX_NOTEBOOK_REFRESH"  # "reuse" or "regenerate": write to the journal, never to the recording
EARLIER_FORMATS = "MLX_NOTEBOOK_EARLIER_FORMATS"  # if set, outputs also carry the text that earlier versions saved

# Set by the pytest plugin for its own process, which unlike a variable does not reach subprocesses.
process_default_mode = "auto"
