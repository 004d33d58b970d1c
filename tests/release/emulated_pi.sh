#!/usr/bin/env bash
# Makes FOLDER/venv, a virtual environment whose Python is Debian's for arm64, on an emulated
# Cortex-A72: the core of a Raspberry Pi 4. The packages are unpacked in FOLDER, not installed.
set -euo pipefail
mkdir -p "${1:?usage: $0 FOLDER}"
folder=$(realpath "$1") root=$(realpath "$1")/root
rm -rf "$folder"/{apt,root,venv}
mkdir -p "$folder"/{apt/lists/partial,apt/archives/partial,root,venv/bin}

apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null
  -o Dir::State="$folder/apt" -o Dir::Cache="$folder/apt" -o Debug::NoLocking=true)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -r "$folder/apt"

# onnxruntime crashes if it reads the host's list of cores. qemu looks under the root first.
mkdir -p "$root/proc"
for core in $(seq 0 $(($(nproc --all) - 1))); do
  printf '%s\t: %s\n' processor "$core" Features "fp asimd evtstrm crc32 cpuid" "CPU implementer" 0x41 \
    "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd08 "CPU revision" 3
  echo
done > "$root/proc/cpuinfo"

# With -0, sys.executable is this script, so the Pythons that it starts are emulated too. Its own
# compiler is called aarch64-linux-gnu-g++, which here is the cross-compiler and runs at full speed.
echo "home = $root/usr/bin" > "$folder/venv/pyvenv.cfg"
cat > "$folder/venv/bin/python" <<END
#!/bin/sh
export CPPFLAGS="-idirafter $root/usr/include" PYTHONDONTWRITEBYTECODE=
exec qemu-aarch64 -cpu cortex-a72 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/venv/bin/python"
