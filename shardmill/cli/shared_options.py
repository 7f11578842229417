"""The options of the commands that run a Beam job."""

import click

workers_option = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Cores to use. [default: all]"
)
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress, only warnings.")


class PassesOptionsOn(click.Command):
    """Keeps the options that aren't its own, with their values, for Beam."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        own = {name for parameter in self.get_params(context) for name in parameter.opts}
        kept: list[str] = []
        passed: list[str] = []
        expects_value = False
        for arg in args:
            is_foreign = arg.startswith("--") and arg != "--" and arg.partition("=")[0] not in own
            is_value = expects_value and not arg.startswith("-")
            (passed if is_foreign or is_value else kept).append(arg)
            expects_value = is_foreign and "=" not in arg
        context.meta["beam_args"] = passed
        return super().parse_args(context, kept)
