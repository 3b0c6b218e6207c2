#!/bin/bash
# Usage: s3.sh DIR      Installs SeaweedFS, a real S3 service, as DIR/bin/weed.
set -euo pipefail
# 4.12 to 4.20 may spin on a whole core while idle (SeaweedFS issue 9045).
version=4.09
prefix=$1/s3-$version
[ -x "$prefix/bin/weed" ] ||
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "seaweedfs=$version"
mkdir -p "$1/bin"
ln -sf "$prefix/bin/weed" "$1/bin/weed"
