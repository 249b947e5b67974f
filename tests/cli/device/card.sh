# Runs inside nfp-ref's machine. See card.rs.
set -eu
cd /run
cp "$XDPFIT" xdpfit
cp "$ROOT"/tests/cli/device/fixtures/blocklist.txt .
printf '%s\n' '[block]' 'address_files = ["blocklist.txt"]' >rules.toml
cp "$SPLIT" split.o

# expect STATUS COMMAND PHRASE...
expect() {
    wanted=$1 status=0
    echo "\$ $2"
    eval "$2" >output 2>&1 || status=$?
    cat output
    [ "$status" = "$wanted" ] || { echo "FAILED: status $status"; exit 1; }
    shift 2
    for phrase; do grep -qF -- "$phrase" output || { echo "FAILED: no '$phrase'"; exit 1; }; done
}
x() { ./xdpfit "$@" --iface nfp0; }
await() { timeout 120 sh -c "until grep -q '$1' watch.log; do sleep 0.2; done" || { cat watch.log; exit 1; }; }

# The program and its maps are on the device.
expect 0 'x load --mode offload' 'in offload mode'
expect 0 'ip link show nfp0' xdpoffload
expect 0 'bpftool prog show name filter' 'offloaded_to nfp0'
expect 0 'bpftool map show name block_addresses' 'offloaded_to nfp0'

# The card processes no packets, so a counter is set by hand. It lasts through every change of program.
bpftool map update name filter_counters key 0 0 0 0 value 5 1 0 0 0 0 0 0 0 0 1 0 0 0 0 0
expect 0 'x load filter.v2 --mode generic' 'kept its rules and counters'
expect 0 'ip link set nfp0 mtu 9000'
expect 2 'x load --mode offload' 'the largest MTU that works is 1888'
expect 0 'ip link set nfp0 mtu 1500'
expect 0 'x load --mode offload' 'kept its rules and counters'

# A refusal names the map or the call, with its line, and leaves the filter running.
expect 1 'x load "$ROOT"/tests/cli/device/fixtures/host_only.o' 'host_only.c:' '`seen`' percpu_array bpf_ktime_get_ns help
expect 0 'x status' filter.v3

# Rules are compiled into a new program, which is slow in this machine. More addresses need only entries.
expect 0 'x apply rules.toml' '3 added, 0 removed'
expect 0 'bpftool map show name rules_narrow' 'offloaded_to nfp0'
./xdpfit apply rules.toml --iface nfp0 --watch 2>watch.log &
await 'after 0 updates'
printf '%s\n' 10.3.4.0/22 2001:db8::/32 >unsaved
mv unsaved blocklist.txt
await 'blocking 2 addresses'
kill $!
wait $!
expect 0 'x apply --list' 10.3.4.0/22
expect 0 'bpftool map dump name rules_narrow' 'Found 5 elements'
expect 0 'x stats --format json' '"pass":261,"pass_bytes":65536'

# The firmware creates no entries for an array, and nothing on a card is pinned.
printf '%s\n' '.map table array key=4 value=4 entries=3 pinned' 'r1 = map[table]' 'r0 = 2' exit >array.bpf
expect 0 'x load array.bpf' '`table` is pinned, and that is ignored'
expect 0 'bpftool map dump name table' 'Found 3 elements'

# Any object, with its perf events left on the host.
expect 0 'x load "$ROOT"/tests/corpus/objects/sample_slice.v3.o' 'in offload mode'
expect 0 'x map list'
expect 0 'x map show'
expect 0 'x unload' 'unloaded sample_slice from nfp0 (offload mode)'
expect 0 'x status' 'nfp0 has no XDP program'

# A split program is two attachments. Wherever a load or an unload might be killed, the card's half is never alone.
printf '%s\n' 'r0 = 2' exit >pass.bpf
ip link set nfp0 up
ip monitor link >events &
until [ -s events ]; do ip link set nfp0 alias watched; sleep 0.2; done
expect 0 'x load split.o --mode offload' 'split with a host half'
expect 0 'x status' 'offload, split '
expect 0 'x load split.o --keep-maps' 'replacing forward' 'kept `forwarded`'
expect 0 'x unload' 'unloaded forward from nfp0 (offload mode, split)'
expect 0 'x load split.o'
expect 0 'x load pass.bpf --mode generic' 'replacing forward'
kill $!
expect 0 'cat events' xdpmulti
expect 1 'grep -E "mtu [0-9]+ xdpoffload" events'

# Another tool takes a half away.
expect 0 'x load split.o'
expect 0 'ip link set nfp0 xdpoffload off'
expect 0 'x status' 'card half is missing'
expect 0 'x load split.o'
expect 0 'ip link set nfp0 xdpgeneric off'
expect 0 'x status' 'host half is missing'
expect 0 'x unload'
echo 'all passed'
