# Runs inside nfp-ref's machine, and prints how many of the frames each line matches. See flower.rs.
set -eu
for module in sch_ingress cls_flower act_gact; do
    xzcat "$2"/kernel/lib/modules/"$(uname -r)"/kernel/net/sched/$module.ko.xz >/run/module.ko
    insmod /run/module.ko
done
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
ip link add near type veth peer name far
ip link set near up
ip link set far up
tc qdisc add dev far ingress
awk '{ print "filter add dev far ingress prio " NR " " $0 " action continue" }' "$1"/lines | tc -batch -
python3 -c '
import socket, sys
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("near", 0))
for line in sys.stdin:
    link.send(bytes.fromhex(line))
' <"$1"/frames
tc -s filter show dev far ingress | awk '$1 == "Sent" { print $4 }'
