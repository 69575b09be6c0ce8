"""What a kept run records of its sweep as a whole, and opening one again."""

import dataclasses
from pathlib import Path
from typing import Any

from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.runs import kept
from mlx_notebook.sweeps.inputs.grid import ONLY_THE_PROMPT, IndexLevel
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.rows.outline import Outline, Traits
from mlx_notebook.sweeps.rows.stored_rows import StoredRows
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.rows.value_json import decode, encode

PROMPT_CHARACTERS = 60


def outline_json(run: SweepRows) -> Json:
    variants = [[list(key), list(map(_plain, labels.values()))] for key, labels in run.outline.variants.items()]
    about = run.described() | {"variants": variants, "slots": run.outline.slots, "traits": vars(run.traits)}
    return dict(encode(about | {"digest": run.digest}, set()))


def summary_json(run: SweepRows) -> Json:
    """What the list of runs shows of it."""
    source = run.outline.source
    template = source["template"][0]
    template = source["prompts"][0] if template == ONLY_THE_PROMPT and "prompts" in source else template
    prompt = clip(" ".join(template[: 10 * PROMPT_CHARACTERS].split()), PROMPT_CHARACTERS)
    about = {"model": ", ".join(run.traits.model_names[:3]), "prompt": prompt, "rows": run.size}
    return about | {"ran": run.ledger.ran_count, "pass_rate": run.pass_rate}


def load(folder: Path, name: int | str) -> SweepRows | None:
    """The run with this number or token, or None if there is none. Raises ChatError if it cannot be read."""
    if (found := kept.copy_run(folder, name)) is None:
        return None
    try:
        about, size = decode(found[0]), found[1].row_count
        outline = Outline.from_json(about)
        columns = outline.variant_columns
        variants = {tuple(key): dict(zip(columns, labels, strict=True)) for key, labels in about["variants"]}
        outline = dataclasses.replace(outline, variants=variants, slots=about["slots"])
        if size < about["rows"]:
            outline.warnings.append(f"This run did not finish, and has only {size:,} of its {about['rows']:,} rows.")
            outline = dataclasses.replace(
                outline, levels=outline.levels or (IndexLevel(None, None),), has_own_index=True
            )
        run = SweepRows(size, outline, StoredRows(outline, found[1]))
        run.traits = Traits(**about["traits"])
        for index, entry in enumerate(run.stored.entries()):
            run.ledger.add(index, entry)
        run.digest = about["digest"]
    except Exception as error:
        raise ChatError(f"Run {name} is damaged ({one_line(error)}). Run the sweep again.") from None
    run.all_graded.push(Finished("end"))
    return run


def _plain(label: Any) -> Any:
    return label if isinstance(label, str | int | float | None) else as_text(label)
