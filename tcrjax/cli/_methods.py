from ._printing import print_lines


def methods() -> None:
    """List the erasers that --method takes, and what each guarantees."""
    from tcrjax import erasers

    for name, kind, needs, guarantee in erasers.catalogue_table()[1:]:
        print_lines([f"{name} ({kind}; needs: {needs})", f"    Guarantees: {guarantee}"])
