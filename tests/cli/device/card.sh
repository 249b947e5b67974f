# Runs inside nfp-ref's machine. See card.rs.
set -eu
cd /run
cp "$XDPFIT" xdpfit
cp "$ROOT"/tests/cli/device/fixtures/blocklist.txt .
printf '%s\n' '[block]' 'addresses = ["192.0.2.7", "2001:db8::7"]' 'address_files = ["blocklist.txt"]' 'ports = ["udp/1900"]' >rules.toml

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

# The program and its maps are on the device, and so are those that rules are compiled into.
expect 0 'x load --mode offload' 'in offload mode'
expect 0 'ip link show nfp0' xdpoffload
expect 0 'bpftool prog show name filter' 'offloaded_to nfp0'
expect 0 'bpftool map show name block_addresses' 'offloaded_to nfp0'

# The card processes no packets, so a counter is set by hand. It lasts through every change of program.
bpftool map update name filter_counters key 0 0 0 0 value 5 1 0 0 0 0 0 0 0 0 1 0 0 0 0 0
expect 0 'x load filter.v2' 'in offload mode' 'kept its rules and counters'
expect 0 'x apply rules.toml' '6 added, 0 removed'
expect 0 'bpftool map show name rules_narrow' 'offloaded_to nfp0'
expect 0 'x stats --format json' '"pass":261,"pass_bytes":65536'

# Rules that do not fit change nothing.
x apply --list >before
cp "$ROOT"/tests/cli/device/fixtures/rules-v2.toml .
expect 1 'x apply rules-v2.toml --code-store 300' 'do not fit the card' 300
expect 0 'x apply --list | cmp - before'

# A refusal names the map or the call, with its line, and leaves the filter running.
expect 1 'x load "$ROOT"/tests/cli/device/fixtures/host_only.o' 'host_only.c:' '`seen`' percpu_array bpf_ktime_get_ns help
expect 0 'x status' filter.v2

# State follows the filter to the host and back.
expect 0 'x load --mode generic' 'kept its rules and counters'
expect 0 'ip link set nfp0 mtu 9000'
expect 2 'x load --mode offload' 'the largest MTU that works is 1888'
expect 0 'ip link set nfp0 mtu 1500'
expect 0 'x load --mode offload' 'kept its rules and counters'
expect 0 'x apply rules.toml --dry-run' '0 to add, 0 to remove'
expect 0 'x stats --format json' '"pass":261,"pass_bytes":65536'

# A list that is replaced while it is being sent.
./xdpfit apply rules.toml --iface nfp0 --watch 2>watch.log &
await 'after 0 updates'
for last in 250 200 3; do
    for network in 1 2 3 4; do seq -f "10.$last.$network.%g" "$last"; done >unsaved
    mv unsaved blocklist.txt
    expect 0 'x stats' pass
done
await 'blocking 14 addresses'
kill $!
wait $!
expect 0 'x apply --list' 10.3.4.3
expect 0 'x apply rules-v2.toml' '4 rules'
expect 0 'x stats' office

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
expect 0 './xdpfit opt --split "$ROOT"/tests/cli/device/fixtures/forward.o -o split.o'
ip monitor link >events &
expect 0 'x load "$ROOT"/tests/cli/device/fixtures/forward.o --mode offload --split' 'split with a host half'
expect 0 'x status' 'offload, split '
expect 0 'x load split.o --keep-maps' 'replacing forward' 'kept `forwarded`'
expect 0 'x unload' 'unloaded forward from nfp0 (offload mode, split)'
expect 0 'x load split.o'
expect 0 'x load checksum_loop --mode generic' 'replacing forward'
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
