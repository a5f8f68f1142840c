"""The environment variables that tell a command its place among a site's pods."""


def group_variables(*, pods: int, number: int, first_address: str, store_port: int) -> dict[str, str]:
    """Return the variables for pod `number`. The first pod is number 0, and serves torch's store."""
    return {
        # torchrun takes the default of each flag from the variable PET_FLAG.
        "PET_NNODES": str(pods),
        "PET_NODE_RANK": str(number),
        "PET_MASTER_ADDR": first_address,
        "PET_MASTER_PORT": str(store_port),
        # These make a plain script one rank on each pod. torchrun replaces them for its own workers.
        "MASTER_ADDR": first_address,
        "MASTER_PORT": str(store_port),
        "WORLD_SIZE": str(pods),
        "RANK": str(number),
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
    }
