"""Select and validate the device."""

import torch


def resolve_device(name: torch.device | str | None = None) -> torch.device:
    """Return the device `name` if it is available. The default is the accelerator, or the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return torch.device(accelerator.type if accelerator else "cpu")
    available = ["cpu"]
    if accelerator:
        count = torch.accelerator.device_count()
        available += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if str(name) not in available:
        raise ValueError(f"this machine has no device {str(name)!r}. Use: {', '.join(available)}")
    return torch.device(name)
