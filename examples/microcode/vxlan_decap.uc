/*
 * Terminate VXLAN tunnels: check the VNI and the remote endpoint, strip the outer headers, and tag
 * the inner frame with the tenant's VLAN if it has one.
 */
#include "xdp.uc"

#define TENANTS 1           // table id
#define UDP 17
#define VXLAN_PORT 4789
#define UDP_END 42
#define OUTER_SIZE 50
#define ETHERNET_SIZE 14
#define VLAN_SIZE 4

// The previous result that makes an `indirect_ref` command move this many words.
#define WORDS(n) (0x80 + (((n) - 1) << 8))

#macro require(condition, otherwise)
    .if_unsigned (!(condition))
        br[otherwise]
    .endif
#endm

.reg sender     // kept across the lookup, so it gets a register that survives one

.begin
    .reg $type $version $fragment $protocol $source $destination $ports $udp_size $flags $vni
    .xfer_order $type $version $fragment $protocol $source $destination $ports $udp_size $flags $vni
    immed[--, WORDS(10)]
    mem[read32, $type, PACKET, 10, max_10], indirect_ref, ctx_swap[done], defer[2]
        load_length()

    require(length >= UDP_END && byte($type, 1) == 0x08 && byte($type, 0) == 0x00, pass#)
    require(byte($version >> 24 & 0xf, 0) == 5 && byte($protocol, 2) == UDP, pass#)
    require($fragment << 18 == 0, pass#)
    require(byte($ports, 1) == VXLAN_PORT >> 8 && byte($ports, 0) == (VXLAN_PORT & 0xff), pass#)
    require(length >= OUTER_SIZE + ETHERNET_SIZE && bit($flags, 27), drop#)

    alu_shf[KEY, --, B, $vni, >>8]
    alu[sender, --, B, $source]
.end

lookup(TENANTS)
beq[drop#]

.reg $remote $vlan
.xfer_order $remote $vlan
.reg add64, inner_size, strip, vlan
mem[read32, $remote, VALUE, 2], ctx_swap[done], defer[2]
    alu[value_low, value_low, +, 8]     ; on to the count of packets
    immed[add64, ADD64]

// A remote address of 0 accepts any sender.
alu[--, --, B, $remote]
beq[accept#], defer[3]
    alu[inner_size, length, -, OUTER_SIZE]
    immed[strip, OUTER_SIZE]
    alu[--, sender, XOR, $remote]
bne[drop#]

accept#:
count(add64, 1)
alu[value_low, value_low, +, 8]         ; on to the count of bytes
count(add64, inner_size)

// Read big-endian, the VLAN has the byte order that a little-endian write turns into the wire's.
ld_field_w_clr[vlan, 1100, $vlan], load_cc
beq[strip#]
.begin
    // Move the inner addresses back, and put the tag after them.
    .reg $head[4]
    mem[read32_swap, $head, PACKET, OUTER_SIZE, 3], ctx_swap[done], defer[2]
        alu[$head[3], vlan, OR, 0x81]
        immed[strip, OUTER_SIZE - VLAN_SIZE]
    alu[$head[0], --, B, $head[0]]
    mem[write32_swap, $head, PACKET, OUTER_SIZE - VLAN_SIZE, 4], ctx_swap[done], defer[2]
        alu[$head[1], --, B, $head[1]]
        alu[$head[2], --, B, $head[2]]
.end

strip#:
alu[PACKET, PACKET, +, strip]
alu[PACKET_SIZE, PACKET_SIZE, -, strip]

pass#:
finish(XDP_PASS)

drop#:
finish(XDP_DROP)
