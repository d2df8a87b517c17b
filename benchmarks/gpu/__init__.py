"""The GPU path: `compile` needs no card, and `report` measures one."""
