"""`tilewright serve`."""

import contextlib
import os
import re
import signal
from dataclasses import replace
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.output import note, require_extra
from tilewright.engine.settings import Settings
from tilewright.runtime.terminal import visible
from tilewright.serve.options import Options, is_loopback, listen, url_of

KEY_VARIABLE = "TILEWRIGHT_API_KEY"


@options.with_settings(gpu_memory_share=0.9)
def serve(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    served_name: Annotated[str | None, typer.Option(help="What clients call the model.  [default: MODEL]")] = None,
    api_key: Annotated[
        list[str] | None, typer.Option(help=f"Clients must send it; repeat it for several.  [default: ${KEY_VARIABLE}]")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="The most completions that wait for the batch.")
    ] = Options.max_queue,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = Options.max_body_bytes,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long open requests may go on after SIGTERM.")
    ] = Options.drain_seconds,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let web pages from there use it; repeat it for several.")
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Serve a model over OpenAI's HTTP interface."""
    require_extra("serve")
    if name is not None:
        if settings.model not in (name, options.DEFAULT_MODEL):
            raise ValueError(f"the model is given twice, as {name!r} and as --model {settings.model!r}")
        settings = replace(settings, model=name)
    keys = tuple(api_key or ())
    if not keys and KEY_VARIABLE in os.environ:  # typer would take an empty one for none
        keys = tuple(re.split(r"\n\s*", os.environ[KEY_VARIABLE].strip()))
    served_name = str(settings.model) if served_name is None else served_name
    chosen = Options(served_name, keys, max_queue, max_body_bytes, drain_seconds, tuple(allowed_origins or ()))
    if settings.tensor_parallel > 1:  # under torchrun, the port is for rank 0 alone
        from tilewright.engine.parallel.follower import follow_unless_first

        follow_unless_first(settings.tensor_parallel, settings.model)
    with listen(host, port) as listener:
        if not keys and not is_loopback(listener):
            note(f"Anyone who can reach {url_of(listener)} may use the model; to require a key, set {KEY_VARIABLE}.")
        from tilewright.engine.core import Engine
        from tilewright.serve.server import Server

        with contextlib.closing(Engine(settings)) as engine:
            if engine.device.type == "cuda":
                note("Compiling kernels and capturing graphs.")
            engine.warm_up()
            server = Server(engine, chosen)
            for number in (signal.SIGINT, signal.SIGTERM):  # from the moment that it says it is ready
                signal.signal(number, server.handle_exit)
            print(f"Serving {visible(chosen.name)} at {url_of(listener)}/v1", flush=True)
            server.run_on(listener)
            for number in (signal.SIGINT, signal.SIGTERM):  # or Python's exit would bring the defaults back
                signal.signal(number, signal.SIG_IGN)
            if engine.failure is not None:
                raise typer.Exit(1)  # the stepper has said why
