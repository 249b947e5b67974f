// Loads every program and map of an object with cilium/ebpf, and says why if it cannot.
package main

import (
	"log"
	"os"

	"github.com/cilium/ebpf"
)

func main() {
	if _, err := ebpf.LoadCollection(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}
