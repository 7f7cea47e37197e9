#!/bin/sh
# Downloads tiny Shakespeare, from Andrej Karpathy's char-rnn, and checks it.
#
#   get_tinyshakespeare.sh [FILE]    FILE is data/tinyshakespeare.txt unless given
set -eu
target=${1:-data/tinyshakespeare.txt}
url=${TINY_SHAKESPEARE_URL:-https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt}
sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed

fail() { printf '%s\n' "$*" >&2 && exit 1; }
is_whole() { [ "$(openssl dgst -sha256 -r <"$1" | cut -d' ' -f1)" = $sha256 ]; }

if [ -e "$target" ]; then
    is_whole "$target" || fail "$target is not tiny Shakespeare: its SHA-256 differs. Move it away to download it again."
    exit 0
fi
mkdir -p "$(dirname "$target")"
trap 'rm -f "$target.part"' EXIT
echo "Downloading tiny Shakespeare (1.1 MB) to $target" >&2
curl --fail --silent --show-error --location --connect-timeout 4 --speed-time 5 --speed-limit 1000 \
    --output "$target.part" "$url" || fail "Could not download tiny Shakespeare: is there a network?"
is_whole "$target.part" || fail "The download is not tiny Shakespeare: its SHA-256 differs."
mv "$target.part" "$target"
