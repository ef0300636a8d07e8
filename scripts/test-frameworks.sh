#!/usr/bin/env bash
# Runs the adapters' tests, with no network, at the newest or the oldest versions that they accept. It first makes
# .venv-newest or .venv-oldest, which adds those versions to what .venv has. With --setup, it does only that.
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
newest) packages=('transformers==5.27.*' 'lightning==2.6.*' 'pytorch-lightning==2.6.*' trl==1.21.0 peft wandb mlflow-skinny sqlalchemy alembic
  'deepspeed==0.20.*') ;;
oldest) packages=(transformers==5.17.0 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0 datasets) ;;
*) echo "usage: $0 newest|oldest [--setup | PYTEST_ARGUMENT...]" >&2 && exit 2 ;;
esac
venv=.venv-$1
[ "$1" = newest ] && chosen=() || chosen=(-k 'not trl and not services and not trackers')
shift
[ -x .venv/bin/viceroy ] || scripts/setup.sh --tests

site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

if [ ! "$venv/.installed" -nt scripts/test-frameworks.sh ]; then
  echo "Installing ${packages[*]} into $venv"
  .venv/bin/python -m venv --without-pip "$venv"
  echo "import site; site.addsitedir('$(site .venv)')" >"$(site "$venv")/viceroy.pth"
  "$venv/bin/python" -m pip --disable-pip-version-check install --quiet --no-warn-conflicts "${packages[@]}"
  "$venv/bin/python" -c 'import huggingface_hub as hub
hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"])'
  touch "$venv/.installed"
fi
[ "${1:-}" != --setup ] || exit 0
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
exec scripts/isolated.sh "$venv/bin/python" -m pytest -p pytest_timeout -m 'slow or heavy' tests/integrations "${chosen[@]}" "$@"
