# The container's command, under Docker's init:  sh entry.sh GRACE DEADLINE
#
# GRACE is in tenths of a second. DEADLINE is in seconds, or empty. SIGUSR1 is jobbridge's stop.
# /jobbridge/ending gets the first reason for the job's end: exit, stop, deadline or signal.
# The variables' prefix keeps them apart from the job's own.

# shellcheck shell=sh

# Below, every process in sight counts as the job's, which is true only in a container.
[ "$PPID" = 1 ] && [ "$0" = /jobbridge/entry.sh ] || exit 125

jb_end() {
    [ -z "$jb_cause" ] || return 0
    jb_cause=$1
    echo "$1" >/jobbridge/ending
}

jb_any_left() {
    for jb_path in /proc/[0-9]*; do
        case ${jb_path##*/} in 1 | "$$") ;; *) return 0 ;; esac
    done
    return 1
}

jb_cause='' jb_status=''
trap 'jb_end stop' USR1
trap 'jb_end deadline' USR2
trap 'jb_end signal' TERM INT HUP QUIT

# Where the image has the tools: with the signals that `&` ignores put back, and in a session of its
# own, so that the job's `kill 0` isn't taken for a signal from outside.
(
    set -- /usr/bin/env --default-signal=INT,QUIT
    "$@" true 2>/dev/null || set --
    exec "$@" $(command -v setsid) /bin/sh -c '. /jobbridge/job.sh' sh
) </dev/null 2>&1 &
jb_job=$!

exec >/dev/null 2>&1
PATH=/usr/bin:/bin:$PATH
[ -z "$2" ] || { sleep "$2" && kill -USR2 $$; } &

[ -n "$jb_cause" ] || { wait "$jb_job"; jb_status=$?; }
[ -z "$jb_cause" ] || jb_status=''
jb_end exit
trap '' USR1 USR2 TERM INT HUP QUIT

# All but init and this shell, at once: a parent whose child died first might end without its handler.
kill -TERM -1
jb_waited=0
while jb_any_left && [ "$jb_waited" -lt "$1" ]; do
    if sleep 0.1; then jb_waited=$((jb_waited + 1)); else sleep 1; jb_waited=$((jb_waited + 10)); fi
done
kill -KILL -1
[ -n "$jb_status" ] || { wait "$jb_job"; jb_status=$?; }
exit "$jb_status"
