from tilewright.cli.output import AsJson, print_json, print_table


def info(as_json: AsJson = False) -> None:
    """Show the versions, the GPUs and where compiled kernels are kept."""
    from tilewright.bench import machine

    found = machine.describe()
    if as_json:
        print_json(found)
        return
    rows = [(name, version or "not available") for name, version in found["versions"].items()]
    rows.append(("cache", found["cache_dir"]))
    for index, gpu in enumerate(found["gpus"]):
        support = "supported" if gpu["supported"] else "too old for the kernels, which need 8.0"
        size = f"{gpu['sm_count']} SMs, {gpu['memory_bytes'] / 1e9:.0f} GB at {gpu['bytes_per_second'] / 1e12:.2f} TB/s"
        rows.append((f"GPU {index}", f"{gpu['name']}: {size}, compute capability {gpu['capability']} ({support})"))
    if not found["gpus"]:
        rows.append(("GPU", "none; everything runs on the CPU"))
    print_table(("", ""), rows)
