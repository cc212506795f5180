"""Compiling Inductor's kernels for a card, with Inductor's own options."""


class DoesNotFit(Exception):
    pass


def assemble(kernels, card):
    """Compile each kernel to a cubin, and raise if none of its configurations fits the card's shared memory."""
    for kernel in kernels:
        needs = []
        for config in _in_the_order_tried(kernel.configs):
            binary = kernel._precompile_config(config).kernel
            assert binary.asm["cubin"]
            needs.append(binary.metadata.shared)
            if needs[-1] <= card.shared_bytes:
                break
        else:
            raise DoesNotFit(f"{kernel.inductor_meta['kernel_name']} needs {min(needs)} bytes of shared memory")


def _in_the_order_tried(configs):
    yield from configs
    configs[-1].num_stages = 1  # Inductor's last resort
    yield configs[-1]
