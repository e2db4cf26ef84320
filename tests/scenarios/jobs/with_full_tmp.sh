#!/bin/sh
# Runs a command with a /tmp that has no free inode. Needs a mount namespace of its own.
# The folders in $KEEP, one a line, stay as they are.
set -eu
mount -t tmpfs -o nr_inodes=64 tmpfs /mnt
echo "$KEEP" | sed -n 's|^/tmp/||p' | while read -r folder; do
    mkdir -p "/mnt/$folder"
    mount --bind "/tmp/$folder" "/mnt/$folder"
done
for number in $(seq 64); do touch "/mnt/$number" 2>/dev/null || break; done
mount --rbind /mnt /tmp
exec "$@"
