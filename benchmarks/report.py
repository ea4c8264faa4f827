"""Ratios and verdicts from the timings, and their Markdown."""

from benchmarks.contenders import KERAS_STEPS, NOT_PEERS
from benchmarks.workloads import LOSS_EPOCHS, Workload

SCAN_ALLOWANCE = 1.05  # `fit` may take this much longer than the hand-written loop
RACE_FLOOR, RACE_TARGET = 2, 4


def against_peers(times: dict[str, float]) -> dict:
    peers = [name for name in times if name not in NOT_PEERS]
    if not peers or "jaxnet" not in times:
        return {}
    fastest = min(peers, key=times.__getitem__)
    return {"fastest_peer": fastest, "ratio": times[fastest] / times["jaxnet"]}


def compare(workload: Workload, rows: dict[str, dict], peak_gflops: float) -> dict:
    times = {name: row["step_us"] for name, row in rows.items() if "step_us" in row}
    for name, microseconds in times.items():
        rows[name]["peak_share"] = workload.flops / microseconds / 1e3 / peak_gflops
    result = {"contenders": rows, **against_peers(times)}
    for name in ("flax", "scan"):
        if name in times and "jaxnet" in times:
            result[f"{name}_ratio"] = times[name] / times["jaxnet"]
    floors = {
        "ratio": workload.floor,
        "flax_ratio": workload.flax_floor,
        "scan_ratio": 1 / SCAN_ALLOWANCE,
    }
    result["floors"] = {key: floor for key, floor in floors.items() if floor}
    result["missed"] = [key for key, floor in floors.items() if result.get(key, floor) < floor]
    if workload.peak_target:
        result["target"] = f"{workload.peak_target:.0%} of peak"
        result["target_met"] = rows.get("jaxnet", {}).get("peak_share", 0) >= workload.peak_target
    else:
        result["target"] = f"{workload.target:g}x"
        result["target_met"] = result.get("ratio", 0) >= workload.target
    return result


def compare_race(rows: dict[str, dict]) -> dict:
    times = {name: row["seconds"] for name, row in rows.items() if row.get("reached")}
    result = {"contenders": rows, **against_peers(times)}
    ratio = result.get("ratio", RACE_FLOOR if "jaxnet" in times else 0)
    return result | {
        "floors": {"ratio": RACE_FLOOR},
        "missed": ["ratio"] if "jaxnet" in rows and ratio < RACE_FLOOR else [],
        "target": f"{RACE_TARGET}x",
        "target_met": ratio >= RACE_TARGET,
    }


def table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def cells(row: dict, **formats: str) -> list[str]:
    if "status" in row:
        return [row["status"]] + ["-"] * (len(formats) - 1)
    return ["-" if row.get(key) is None else format(row[key], f) for key, f in formats.items()]


def verdict(result: dict) -> list[str]:
    def ratio(key):
        text = f"{result[key]:.2f}x" if key in result else "-"
        return f"**{text} MISSED**" if key in result["missed"] else text

    floors = result["floors"]
    flax_floor = f" and {floors['flax_ratio']:g}x Flax" if "flax_ratio" in floors else ""
    return [
        result.get("fastest_peer", "-"),
        ratio("ratio"),
        f"{floors['ratio']:g}x{flax_floor}",
        result["target"] + (" (met)" if result["target_met"] else ""),
        ratio("flax_ratio"),
        ratio("scan_ratio"),
    ]


def markdown(results: dict) -> str:
    versions = [f"{n} {r.get('version') or r['status']}" for n, r in results["libraries"].items()]
    parts = [
        "{cpu}, {cores} cores; JAX device {device}; float32 matmul peak {peak_gflops:,.0f} "
        "GFLOP/s. Python {python}, jax {jax}, ".format(**results["machine"])
        + f"{', '.join(versions)}."
    ]
    verdicts = {**results["workloads"]}
    if verdicts:
        rows = [
            [
                name,
                who,
                *cells(row, first_call_s=".2f", step_us=",.1f", loss=".3f", peak_share=".0%"),
            ]
            for name, result in verdicts.items()
            for who, row in result["contenders"].items()
        ]
        parts += [
            table("Workload, Contender, First call (s), Step (µs), Loss, Of matmul peak", rows),
            f"The first call builds, compiles and trains for {LOSS_EPOCHS} epochs, or predicts "
            "once; the loss is its last epoch's mean. A step is the median over the rounds. In "
            "sweep it is one member's step: jaxnet trains all the members, and a peer trains one. "
            f"keras.steps is Keras with steps_per_execution={KERAS_STEPS}.",
        ]
    if race := results.get("to_89"):
        verdicts["to 89%"] = race
        rows = [
            [who, *cells(row, seconds=".1f", epochs="d", accuracy=".2%", reached="")]
            for who, row in race["contenders"].items()
        ]
        parts += [
            table("To 89%, Seconds, Epochs, Test accuracy, Reached", rows),
            "A comparison of recipes on Fashion-MNIST, compilation included: jaxnet's defaults "
            "against plain Adam. Peers stop at the first epoch that passes. jaxnet's time is "
            "that of the shortest `fit` that passes; shorter attempts are not counted.",
        ]
    rows = [[name, *verdict(result)] for name, result in verdicts.items()]
    parts += [
        table("Workload, Fastest peer, Ratio, Floor, Target, Ratio to Flax, Ratio to scan", rows),
        "A ratio is the other's time over jaxnet's. The hand-written scan is a reference, not a "
        f"peer: jaxnet may trail it by {SCAN_ALLOWANCE - 1:.0%}.",
    ]
    return "\n\n".join(parts)
