"""Why a layer is wrong and what to do: stages, hints, probes and reproducers."""
