# Sourced by the other scripts: builds a development environment unless it is current, and enters it.
# EXECUTORCH=1.5 or 1.6 picks another release, in an environment of its own.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

pins=requirements/executorch-${EXECUTORCH:-1.4}.txt
venv=.venv${EXECUTORCH:+-$EXECUTORCH}
sources=$(find pyproject.toml "$pins" qpasses/kernels/{native,shaders} -type f -exec cksum {} + | sort | cksum)

if [ "$(cat "$venv/.built" 2>/dev/null)" != "$PWD $sources" ]; then
  echo "Installing into $venv. The first time takes a few minutes." >&2
  python3 -m venv "$venv"
  PIP_CONSTRAINT=$pins "$venv/bin/python" -m pip install --quiet --requirement "$pins" --editable '.[dev]'
  echo "$PWD $sources" >"$venv/.built"
fi
export PATH=$PWD/$venv/bin:$PATH
