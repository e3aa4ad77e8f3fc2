import typer

from tilewright.cli.plan import attention, deformable, launch, ptxas

app = typer.Typer(no_args_is_help=True, help="Ask what fits a card. Needs no GPU.")
for command in (attention.attention, deformable.deformable, launch.launch, ptxas.ptxas):
    app.command()(command)
