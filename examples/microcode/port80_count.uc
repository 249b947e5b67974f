/* Count IPv4 TCP packets sent to port 80. Every packet is passed on. */
#include "xdp.uc"

#define HTTP_PACKETS 1      // table id
#define ETHERNET_SIZE 14
#define TCP_SIZE 20
#define TCP 6

// Reading past the end of a packet is harmless, so one test of the length, at the end, covers it all.
.reg $type_and_ihl $ip_length_and_id $fragment_and_protocol
.xfer_order $type_and_ihl $ip_length_and_id $fragment_and_protocol
mem[read32, $type_and_ihl, PACKET, 12, 3], ctx_swap[done], defer[2]
    load_length()

.if (byte($type_and_ihl, 3) == 0x08 && byte($type_and_ihl, 2) == 0x00 &&  \
     byte($fragment_and_protocol, 0) == TCP)
    .reg ip_size, past_ip, rest, add64, $port
    alu_shf[ip_size, 0x3c, AND, $type_and_ihl, >>6]
    alu[past_ip, ip_size, +, PACKET]
    mem[read32, $port, past_ip, ETHERNET_SIZE + 2, 1], ctx_swap[done], defer[2]
        alu[rest, length, -, ip_size]
        immed[KEY, 0]

    .if (rest >= ETHERNET_SIZE + TCP_SIZE && byte($port, 3) == 0 && byte($port, 2) == 80)
        lookup(HTTP_PACKETS)
        beq[pass#], defer[1]
            immed[add64, ADD64]
        count(add64, 1)
    .endif
.endif

pass#:
finish(XDP_PASS)
