"""Makes a machine without the project's folder look like one that has it.

    sweep ── sweep_side ══ ssh, or a Ray actor ══ node_side ── node ── keeper ── worker

The two sides pass the node's messages on, and move files before an attempt, during it and after it. Only the sweep's
side decides what is written on its machine.
"""
