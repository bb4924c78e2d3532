"""Gives a run the journal of its video."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flowgen.engine.run import Run
from flowgen.host import Host, Request
from flowgen.resume.folder import Unfinished
from flowgen.resume.journal import Journal
from flowgen.resume.recipe import UNASKED, sampling


@contextmanager
def saving(host: Host, request: Request, run: Run, unfinished: Unfinished) -> Iterator[None]:
    """Loads the model. Within this, the run saves its state and goes on from what it finds."""
    assert run.plan is not None
    settings, bits = request.settings, run.savings.kv_bits
    recipe = sampling(settings, request.given)
    recipe |= {"kv.bits": bits, UNASKED: bits != settings.kv.bits}
    unfinished.check_space(run.plan.disk, recipe)
    host.load(run)
    recipe |= {"weights": host.weights_mark, **vars(host.card.config)}
    recipe["dtype"] = str(run.dtype).removeprefix("torch.")
    with ExitStack() as stack:
        stack.callback(run.buffers.held.clear)  # pinned memory must not wait for the collector
        if settings.engine.resume:
            folder, warnings = unfinished.state_folder(recipe)
            run.warn(warnings)
            journal = Journal(folder, recipe, run.device, lambda note: run.warn([note]))
            run.journal = stack.enter_context(journal)
        elif unfinished.has_state:
            unused = f"With engine.resume=false, the state in {unfinished.path} is not used."
            run.warn([f"{unused} It is kept until this video is complete."])
        yield
