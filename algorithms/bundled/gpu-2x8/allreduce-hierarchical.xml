<algo name="hierarchical_allreduce" proto="Simple" nchannels="1" nchunksperloop="8" ngpus="16" coll="allreduce" inplace="1" outofplace="1" minBytes="0" maxBytes="0">
 <gpu id="0" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="1" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="2" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="3" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="4" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="5" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="6" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="7" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="8" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="0" recv="0" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="9" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="1" recv="1" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="10" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="2" recv="2" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="11" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="3" recv="3" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="12" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="4" recv="4" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="13" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="5" recv="5" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="14" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="15" recv="15" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="6" recv="6" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
 <gpu id="15" i_chunks="8" o_chunks="8" s_chunks="0">
  <tb id="0" send="8" recv="8" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="1" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="1" send="9" recv="9" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="2" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="2" send="10" recv="10" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="3" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="3" send="11" recv="11" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="4" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="4" send="12" recv="12" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="5" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="5" send="13" recv="13" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="6" deps="1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="6" send="14" recv="14" chan="0">
   <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="i" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
   <step s="2" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="7" deps="1" hasdep="0"/>
   <step s="3" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
  </tb>
  <tb id="7" send="7" recv="7" chan="0">
   <step s="0" type="s" srcbuf="o" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="0" deps="1" hasdep="0"/>
   <step s="1" type="rrc" srcbuf="o" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
  </tb>
 </gpu>
</algo>
