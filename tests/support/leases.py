"""A few fictional leases that differ in their parties and little else."""

LEASES = {
    "harbour.txt": ("Quillon Ferries", "Norway"),
    "orchard.txt": ("Brambleworth Cider", "Portugal"),
    "studio.txt": ("Zéphyr Pictures", "Iceland"),
}


def lease(tenant, country):
    return f"""LEASE AGREEMENT

This lease is made between Marlowe Estates, as the landlord of the premises, and {tenant}, as the tenant.

1. Payments

1.1 Rent. {tenant} shall pay nine hundred crowns on the first day of each month, by transfer to the bank.

1.2 Deposit. {tenant} shall lodge two thousand crowns, which are returned when the keys are handed back.

2. Animals. No dog, cat or parrot may be kept on the premises without the landlord's written permission.

3. Disputes. Any quarrel between the parties is governed by the laws of {country} and heard in its courts.
"""


def write_leases(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, details in LEASES.items():
        (folder / name).write_text(lease(*details), encoding="utf-8")
    return folder
