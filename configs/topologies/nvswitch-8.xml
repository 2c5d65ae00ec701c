<!-- Eight NVIDIA GPUs on NVSwitches, four on each of two NUMA nodes of 32 CPUs. -->
<system version="1">
  <cpu numaid="0" affinity="00000000,ffffffff">
    <pci busid="0000:10:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="0" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:20:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="1" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:30:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="2" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:40:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="3" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,00000000">
    <pci busid="0000:50:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="4" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:60:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="5" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:70:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="6" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
    <pci busid="0000:80:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="7" sm="90">
        <nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/>
      </gpu>
    </pci>
  </cpu>
</system>
