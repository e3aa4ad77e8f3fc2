import typer

from tilewright.cli.plan import any_kernel, attention, banks, deformable

app = typer.Typer(no_args_is_help=True, help="Ask what fits a card. Needs no GPU.")
for command in (attention.attention, deformable.deformable, any_kernel.launch, any_kernel.ptxas, banks.banks):
    app.command()(command)
