# The user-space side. `xdpfit build` builds the program.
CFLAGS ?= -O2 -Wall -Wextra

target/my_project-app: app.c
	mkdir -p target
	$(CC) $(CFLAGS) -o $@ $< -lbpf
