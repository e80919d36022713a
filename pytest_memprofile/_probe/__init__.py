"""The probe."""


def enter_vllm() -> None:
    pass
