"""`fedkeel schema`: prints the manifest's JSON Schema."""

import click


@click.command()
def schema() -> None:
    """Print the manifest's JSON Schema, for editors.

    \b
    Example:
      fedkeel schema > federation.schema.json
    """
    from fedkeel.spec.json_schema import schema_text

    click.echo(schema_text(), nl=False)
