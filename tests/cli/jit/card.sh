# Runs inside nfp-ref's machine. See embed.rs.
set -eu
cd /run
cp "$XDPFIT" xdpfit
# The stock driver refuses this program.
cp "$EMBEDDED" embedded.o
objects=$ROOT/tests/corpus/objects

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
by_ip() { "$@" ip -force link set nfp0 xdpoffload obj embedded.o sec xdp; }

stock() {
    expect 2 'x load "$objects"/icmp_echo.v3.o --mode offload --jit' 'lacks the addition' 'make -C driver'
    expect 1 'x load embedded.o --mode offload'
    expect 0 'x status' 'nfp0 has no XDP program'
    # On the host, aya and iproute2 load it as any other object.
    expect 0 'x load embedded.o --mode generic' 'in generic mode'
    expect 0 'ip -force link set nfp0 xdpgeneric obj embedded.o sec xdp'
}

extended() {
    expect 0 'x load "$objects"/port80_count.v3.o --mode offload'
    expect 0 'x status --format json' '"card_code": "driver"'
    expect 0 'x load "$objects"/port80_count.v3.o --mode offload --jit' 'has ever run on a card'
    expect 0 'x status' 'precompiled'
    expect 0 'x load "$objects"/pcp_to_dscp.v3.o --mode offload --jit'
    expect 2 'x load embedded.o --mode generic --jit' '--mode offload'

    # The driver has learnt the counters from the carrier: it lets no later program load them.
    expect 0 'x load --mode offload --jit' 'in offload mode'
    expect 0 'bpftool map update name filter_counters key 0 0 0 0 value 5 1 0 0 0 0 0 0 0 0 1 0 0 0 0 0'
    expect 0 'x load filter.v2 --mode offload' 'kept its rules and counters'
    expect 0 'x stats --format json' '"pass":261,"pass_bytes":65536'

    expect 0 'x unload'
    expect 0 by_ip
    expect 0 'x status --format json' '"card_code": "precompiled"'
    expect 255 'by_ip setpriv --bounding-set=-sys_rawio' 'takes CAP_SYS_RAWIO'
    echo 0 >/sys/module/nfp/parameters/precompiled
    expect 255 by_ip 'nfp.precompiled=1'
    expect 2 'x load --mode offload --jit --force' 'turned off'
    echo 1 >/sys/module/nfp/parameters/precompiled
    mount -t securityfs security /sys/kernel/security
    echo integrity >/sys/kernel/security/lockdown
    expect 255 by_ip 'under kernel lockdown'
    expect 0 'x status' 'precompiled'
}

"$1"
echo 'all passed'
