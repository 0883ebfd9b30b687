from ._printing import print_lines


def methods() -> None:
    """List the erasers that --method takes, and what each guarantees."""
    from tcrjax import erasers

    about = "    Finds the eraser that keeps most within --max-leakage, in `tcrjax erase`."
    print_lines([erasers.AUTO, about])
    for name, kind, needs, guarantee in erasers.catalogue_table()[1:]:
        print_lines([f"{name} ({kind}; needs: {needs})", f"    Guarantees: {guarantee}"])
