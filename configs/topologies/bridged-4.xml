<!-- Four NVIDIA cards on PCIe, joined in pairs by NVLink bridges, on two NUMA nodes of 16 CPUs. -->
<system version="1">
  <cpu numaid="0" affinity="0000ffff">
    <pci busid="0000:10:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="0" sm="80">
        <nvlink target="0000:20:00.0" count="12"/>
      </gpu>
    </pci>
    <pci busid="0000:20:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="1" sm="80">
        <nvlink target="0000:10:00.0" count="12"/>
      </gpu>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffff0000">
    <pci busid="0000:30:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="2" sm="80">
        <nvlink target="0000:40:00.0" count="12"/>
      </gpu>
    </pci>
    <pci busid="0000:40:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="3" sm="80">
        <nvlink target="0000:30:00.0" count="12"/>
      </gpu>
    </pci>
  </cpu>
</system>
