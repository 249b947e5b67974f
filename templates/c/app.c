// Blocks the IPv4 addresses that are given as arguments, and prints the counters.
//
// The program must be loaded. libbpf's calls on maps work alike whether it runs on the host or on a card.

#include <arpa/inet.h>
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <bpf/bpf.h>

#define PROGRAM "xdp_my_project"
#define MAX_MAPS 64

// The map of this name in the copy of the program that was loaded last. The kernel keeps 15 bytes of a name.
static int find_map(const char *name)
{
	int found = -1;
	for (__u32 id = 0; bpf_prog_get_next_id(id, &id) == 0;) {
		__u32 map_ids[MAX_MAPS];
		struct bpf_prog_info program = { .nr_map_ids = MAX_MAPS, .map_ids = (uintptr_t)map_ids };
		__u32 size = sizeof(program);
		int fd = bpf_prog_get_fd_by_id(id);
		int failed = bpf_obj_get_info_by_fd(fd, &program, &size);
		close(fd);
		if (failed || strncmp(program.name, PROGRAM, BPF_OBJ_NAME_LEN - 1) != 0)
			continue;

		for (__u32 i = 0; i < program.nr_map_ids && i < MAX_MAPS; i++) {
			struct bpf_map_info map = {};
			size = sizeof(map);
			fd = bpf_map_get_fd_by_id(map_ids[i]);
			if (bpf_obj_get_info_by_fd(fd, &map, &size) == 0 && strcmp(map.name, name) == 0) {
				close(found);
				found = dup(fd);
			}
			close(fd);
		}
	}
	if (found < 0)
		errx(1, "cannot find map `%s` of `%s`; load the program, and run this as root", name, PROGRAM);
	return found;
}

int main(int argc, char **argv)
{
	int blocked = find_map("blocked");
	struct in_addr address;
	for (int i = 1; i < argc; i++) {
		__u32 present = 1;
		if (inet_pton(AF_INET, argv[i], &address) != 1)
			errx(1, "`%s` is not an IPv4 address", argv[i]);
		if (bpf_map_update_elem(blocked, &address, &present, BPF_ANY) != 0)
			err(1, "cannot block %s", argv[i]);
	}

	int count = 0;
	while (bpf_map_get_next_key(blocked, count ? &address : NULL, &address) == 0)
		count++;

	__u32 first = 0;
	unsigned long long totals[2];
	if (bpf_map_lookup_elem(find_map("counters"), &first, totals) != 0)
		err(1, "cannot read the counters");
	printf("%d blocked, %llu passed, %llu dropped\n", count, totals[0], totals[1]);
	return 0;
}
